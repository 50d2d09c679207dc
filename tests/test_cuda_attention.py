"""The cuda backend's attention against the reference backend's."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.flash import install_flash_attn_double
from tests.support.gpu import PLACES, cuda_backend
from tests.support.steps import SLOTS, random_step
from tgi_eagle.backends.base import AttentionSpec, Norm
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.kv_cache import FP8_DTYPES, KVCache, KVCacheShape
from tgi_eagle.layers.rotary import Rotary, plain_frequencies

TOLERANCES = {torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def assert_as_the_reference(
    backend, seed, head_dims=(12, 64, 80, 128, 256), stored=None, some_queries=True
):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    kv_heads, head_dim = rng.choice([1, 2]), rng.choice(head_dims)
    heads, window = kv_heads * rng.choice([1, 2, 3, 7, 40]), rng.choice([None, None, 1, 3, 17])
    norms = [Norm(1 + torch.randn(head_dim) / 4, 1e-6) if seed % 2 else None for _ in "qk"]
    step = random_step(rng, rng.choice([1, 5, 16]), prefix_start=rng.choice([0, 1]))
    rows = len(step.tokens)
    picked = sorted(rng.sample(range(rows), 3)) if some_queries and seed % 3 == 0 else None
    qkv = torch.randn(rows, (heads + 2 * kv_heads) * head_dim).to(backend.dtype)
    old = torch.randn(2, SLOTS, kv_heads, head_dim).to(backend.dtype)

    results = []
    for each in (backend, ReferenceBackend()):
        moved = replace(step, **{name: each.upload(t) for name, t in step.tensors.items()})
        own_norms = [norm and Norm(each.upload(norm.weight), norm.eps) for norm in norms]
        spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *own_norms)
        shape, scales = (
            KVCacheShape(2, kv_heads, head_dim),
            [(1, 1), (0.5, 0.25)] if stored else None,
        )
        cache = KVCache(shape, SLOTS, each.device, stored or each.dtype, scales)
        cache.write(1, each.indices(range(SLOTS)), *each.upload(old).to(each.dtype))
        rotation = Rotary(plain_frequencies(100.0, head_dim))(moved.rotary_positions)
        attention = each.attention(moved, cache, picked and each.indices(picked))
        results.append(attention(each.upload(qkv).to(each.dtype), 1, spec, rotation).float().cpu())
    # In 8 bits, a key that was rounded to 16 on its way may land on the neighbouring value.
    tolerance = 0.25 if stored and backend.dtype != torch.float32 else TOLERANCES[backend.dtype]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("place", PLACES)
def test_the_kernel_on_random_trees_windows_spans_and_pages(place, seed, monkeypatch):
    sixteen = torch.bfloat16 if place == "gpu" and seed % 8 else torch.float16
    backend = cuda_backend(place, sixteen if seed % 4 == 0 else None)
    if seed % 5 < 2:  # as for a long context
        monkeypatch.setattr(
            "tgi_eagle.backends.cuda.kernels.attention.count_splits", lambda *given: 3
        )
        monkeypatch.setattr("tgi_eagle.backends.cuda.kernels.attention._BLOCK_N", 16)
    assert_as_the_reference(backend, seed)


@pytest.mark.parametrize("stored", FP8_DTYPES.values(), ids=list(FP8_DTYPES))
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("place", PLACES)
def test_an_eight_bit_cache_with_scales(place, seed, stored):
    backend = cuda_backend(place)
    backend.flash_rows = 8
    assert_as_the_reference(backend, seed, stored=stored)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("place", PLACES)
def test_prefill_on_pytorchs_flash_kernel(place, seed):
    backend = cuda_backend(place)
    backend.flash_rows, backend.varlen = 2, None
    assert_as_the_reference(backend, seed, some_queries=False)


@pytest.mark.interpreted
def test_our_calls_into_flash_attn(monkeypatch):
    double = install_flash_attn_double(monkeypatch)
    backend = cuda_backend("cpu", torch.float16)
    backend.flash_rows = 2
    for seed in range(12):
        assert_as_the_reference(backend, seed, some_queries=False)
    assert double.calls >= 6


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_prefill_on_flash_attn(seed):
    pytest.importorskip("flash_attn")
    backend = cuda_backend("gpu")
    backend.flash_rows = 2
    assert_as_the_reference(backend, seed, some_queries=False)


def test_a_long_context_is_split_unless_the_batch_fills_the_gpu():
    kernel = pytest.importorskip("tgi_eagle.backends.cuda.kernels.attention")
    spec, step = AttentionSpec(32, 8, 128, 1.0), random_step(random.Random(0), 16, 0)

    def splits(sequences, pages, spec=spec):
        return kernel.count_splits(
            replace(step, page_table=torch.zeros(sequences, pages)), spec, 8 * sequences
        )

    assert (splits(1, 16), splits(1, 512), splits(256, 512)) == (1, 16, 1)
    assert splits(1, 512, replace(spec, window=1024)) == 2
