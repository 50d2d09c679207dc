"""The cuda backend's norms, gates and cache writes against the reference backend's."""

from typing import get_args

import pytest
import torch

from tests.support.gpu import PLACES, cuda_backend
from tgi_eagle.backends.base import Activation, AttentionSpec, Norm, Projection, Rotation
from tgi_eagle.backends.reference import ReferenceBackend, split_heads
from tgi_eagle.backends.weight_types import DenseWeight
from tgi_eagle.core.kv_cache import FP8_DTYPES, KVCache, KVCacheShape

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
REFERENCE = ReferenceBackend()


@pytest.fixture(params=PLACES)
def place(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["usual", "other"])
def backend(request, place):
    other = torch.bfloat16 if place == "gpu" else torch.float16
    return cuda_backend(place, other if request.param == "other" else None)


def random_rows(backend, count, width, layout="dense"):
    rows = backend.upload(torch.randn(count + 1, 2 * width + 3) * 2 + 0.5).to(backend.dtype)
    return {
        "dense": rows[1:, :width].contiguous(),
        "inside": rows[1:, 3 : 3 + width],
        "strided": rows[1:, : 2 * width : 2],
    }[layout]


def random_norm(backend, width, has_bias=False):
    weight, bias = backend.upload(1 + torch.randn(2, width) / 4).unbind()
    return Norm(weight, 0.1, bias if has_bias else None)


def on_host(value):
    if isinstance(value, Norm):
        return Norm(*map(on_host, value))
    return value.float().cpu() if isinstance(value, torch.Tensor) else value


def assert_close(backend, actual, expected):
    assert actual.dtype == backend.dtype
    tolerance = TOLERANCES[backend.dtype]
    torch.testing.assert_close(on_host(actual), expected, atol=tolerance, rtol=tolerance)


SHAPES = [(0, 64, "dense"), (1, 5376, "dense"), (70, 72, "inside"), (5, 1152, "strided")]


@pytest.mark.parametrize(("count", "width", "layout"), SHAPES)
def test_norms_with_and_without_bias_and_residual(backend, count, width, layout):
    rows = random_rows(backend, count, width, layout)
    for has_bias in (False, True):
        for residual in (None, random_rows(backend, count, width, "inside")):
            given = (rows, random_norm(backend, width, has_bias), residual)
            assert_close(backend, backend.norm(*given), REFERENCE.norm(*map(on_host, given)))


@pytest.mark.parametrize(("count", "width", "layout"), SHAPES)
def test_add_and_norm(backend, count, width, layout):
    for before in (None, random_norm(backend, width)):
        rows, residual = (random_rows(backend, count, width, each) for each in ("dense", layout))
        given = (rows, residual, before, random_norm(backend, width))
        expected = REFERENCE.add_norm(*map(on_host, given))
        for actual, wanted in zip(backend.add_norm(*given), expected, strict=True):
            assert_close(backend, actual, wanted)


def test_a_norm_squares_in_float32_and_takes_any_leading_shape(backend):
    rows, norm = random_rows(backend, 6, 40).view(2, 3, 40) * 1000, random_norm(backend, 40)
    assert_close(backend, backend.norm(rows, norm), REFERENCE.norm(on_host(rows), on_host(norm)))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_gated_activations(backend, activation):
    for count, width in ((0, 8), (40, 72), (2, 2100)):
        # Each output is one input, so the product is exact.
        weight = torch.eye(32)[torch.randint(32, (2 * width,))]
        rows, projection = random_rows(backend, count, 32), Projection(DenseWeight(weight))
        expected = REFERENCE.gated_linear(projection, activation)(on_host(rows))
        assert_close(backend, backend.gated_linear(projection, activation)(rows), expected)


def rotate_and_store(backend, qkv, spec, rotation, slots, cache):
    from tgi_eagle.backends.cuda.kernels import rotary

    angles = Rotation(*map(backend.upload, rotation))
    return rotary.rotate_and_store(qkv, angles, backend.upload(slots), cache, 0, spec)


@pytest.mark.parametrize("normed", ["", "q", "k", "qk"])
@pytest.mark.parametrize(("count", "layout"), [(0, "dense"), (9, "inside"), (3, "strided")])
def test_rotary_and_the_cache_write(backend, count, layout, normed):
    norms = [random_norm(backend, 80) if part in normed else None for part in "qk"]
    qkv, angles = random_rows(backend, count, 10 * 80, layout), torch.randn(count, 40)
    rotation, slots = Rotation(angles.cos(), angles.sin()), torch.randperm(20)[:count]
    host_spec = AttentionSpec(6, 2, 80, 1.0, None, *map(on_host, norms))
    expected = split_heads(on_host(qkv).clone(), host_spec, rotation)
    wanted, cache = (
        KVCache(KVCacheShape(1, 2, 80), 20, each.device, each.dtype)
        for each in (REFERENCE, backend)
    )
    wanted.entries.fill_(7), cache.entries.fill_(7)
    wanted.write(0, slots, *expected[1:])

    spec = AttentionSpec(6, 2, 80, 1.0, None, *norms)
    heads = rotate_and_store(backend, qkv, spec, rotation, slots, cache)
    assert_close(backend, heads, torch.cat(expected, dim=1))
    assert_close(backend, cache.entries, wanted.entries)


@pytest.mark.parametrize("stored", FP8_DTYPES.values(), ids=list(FP8_DTYPES))
def test_every_float16_is_rounded_to_eight_bits_as_pytorch_does(place, stored):
    backend = cuda_backend(place, torch.float16)
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 1, 256)
    numbers = numbers[numbers.isfinite().all(2).flatten()]
    count, shape = len(numbers), KVCacheShape(1, 1, 256)
    wanted, cache = (KVCache(shape, count, d, stored, [(2, 0.5)]) for d in ("cpu", backend.device))
    slots, rotation = torch.arange(count), Rotation(torch.ones(count, 128), torch.zeros(count, 128))
    wanted.write(0, slots, numbers, numbers)

    qkv = backend.upload(numbers.repeat(1, 3, 1).flatten(1))
    rotate_and_store(backend, qkv, AttentionSpec(1, 1, 256, 1.0), rotation, slots, cache)
    actual, expected = (each.entries[..., :count, :].cpu().view(stored) for each in (cache, wanted))
    assert torch.equal(actual.float(), expected.float())
