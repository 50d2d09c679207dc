"""The cuda backend's products by quantised weights, against the floats that those stand for."""

import inspect
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.support.fake_cuda import fake_cuda
from tests.support.gpu import PLACES, cuda_backend
from tests.support.graph_double import kernel_launches
from tgi_eagle.backends.base import Norm, Projection
from tgi_eagle.backends.cuda import scaled
from tgi_eagle.backends.cuda.kernels import scaled_tiles
from tgi_eagle.backends.cuda.scaled import MAX_FUSED_ROWS, ScaledProduct
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight

HALVES = [torch.float16, torch.bfloat16]
LONG = MAX_FUSED_ROWS + 1
CODES = {
    Int4Weight: torch.arange(16, dtype=torch.uint8),
    ScaledInt8Weight: torch.arange(-128, 128, dtype=torch.int8),
    Fp8Weight: torch.tensor([n for n in range(256) if n % 128 != 127], dtype=torch.uint8),  # no NaN
}


@pytest.fixture(params=PLACES)
def place(request):
    torch.manual_seed(0)
    return request.param


def backend_at(place, dtype=None):
    backend = cuda_backend(place, dtype)
    backend.multiprocessors = backend.multiprocessors or 132
    return backend


def product_of(backend, weight, bias=None):
    """It is not warmed up, which would take the interpreter longer than the test."""
    on = (backend.device, backend.dtype, backend.multiprocessors)
    return ScaledProduct(weight, Projection(weight, bias), *on)


def random_weight(kind, outputs, inputs, group, scales=torch.float16, zeros=False, scattered=False):
    codes, group_ids = CODES[kind], torch.arange(inputs) // group
    shape = (outputs, int(group_ids[-1]) + 1)
    return kind.from_codes(
        codes[torch.randint(len(codes), (outputs, inputs))],
        ((0.5 + torch.rand(shape)) / len(codes) * inputs**-0.5).to(scales),
        codes[torch.randint(len(codes), shape)] if zeros else None,
        group_ids[torch.randperm(inputs)] if scattered else group_ids,
    )


def assert_near(actual, expected):
    """Within what rounding the weights and the result once would give, in every row."""
    bound = max(1.5 * torch.finfo(actual.dtype).eps, 1e-5) * expected.abs().amax(1, keepdim=True)
    assert actual.shape == expected.shape
    assert ((actual.float().cpu() - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("kind", CODES)
def test_every_code_less_every_zero_is_exact(place, kind, dtype):
    backend, codes = backend_at(place, dtype), CODES[kind]
    outputs, inputs = len(codes), max(len(codes), 128)
    every = codes[(torch.arange(outputs)[:, None] * 3 + torch.arange(inputs)) % len(codes)]
    for zeros in (None,) if kind is Fp8Weight else (None, codes[:, None]):
        weight = kind.from_codes(every, torch.ones(outputs, 1), zeros, torch.zeros(inputs))
        product, expected = product_of(backend, weight), weight.dequantize().T
        for ids in torch.arange(min(inputs, 64)), torch.arange(LONG) % inputs:
            rows = backend.upload(torch.eye(inputs)[ids].to(dtype))
            assert torch.equal(product(rows, None).float().cpu(), expected[ids])


WEIGHTS = {
    "int4": (Int4Weight, 130, 1024, 128),
    "int4 with zeros": (Int4Weight, 48, 576, 64, torch.bfloat16, True),
    "int4 in groups of 32": (Int4Weight, 7, 544, 32, torch.float32),
    "int4, scattered": (Int4Weight, 16, 300, 128, torch.float16, True, True),
    "int4 with a short last group": (Int4Weight, 16, 640, 256),
    "int8 in whole rows": (ScaledInt8Weight, 129, 512, 512, torch.bfloat16),
    "int8 with zeros": (ScaledInt8Weight, 16, 200, 96, torch.float16, True),
    "fp8 in blocks": (Fp8Weight, 140, 576, 128, torch.float32),
    "fp8 in padded rows": (Fp8Weight, 1, 72, 72, torch.float32),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_products_of_few_and_many_rows(place, name):
    weight, number = random_weight(*WEIGHTS[name]), list(WEIGHTS).index(name)
    outputs, inputs = weight.shape
    bias = torch.randn(outputs).bfloat16() if number % 2 == 0 else None
    for dtype in HALVES if place == "gpu" else [[torch.float32, *HALVES][number % 3]]:
        backend = backend_at(place, dtype)
        product = product_of(backend, weight, bias)
        for count in (0, 3, 17, 70, LONG):
            rows = torch.randn(count, inputs).to(dtype)
            exact = torch.nn.functional.linear(rows.float(), weight.dequantize())
            actual = product(backend.upload(rows), None)
            assert actual.dtype == dtype
            if outputs == 1:  # a sum near zero has no digits to compare
                actual, exact = actual.T, exact.T
            if count:
                assert_near(actual, exact if bias is None else exact + bias)


@pytest.mark.parametrize("name", [name for name in WEIGHTS if "scattered" not in name])
def test_a_tied_head_gives_its_rows_as_embeddings(place, name):
    backend, weight = backend_at(place, torch.bfloat16), random_weight(*WEIGHTS[name])
    ids = torch.tensor([weight.shape[0] - 1, 0, weight.shape[0] // 2])
    actual = product_of(backend, weight).weights_of(backend.upload(ids))
    assert torch.equal(actual.cpu(), weight.dequantize()[ids].bfloat16())


def test_a_layer_has_all_that_a_dense_one_has(place):
    backend, reference = backend_at(place), ReferenceBackend()
    weight = random_weight(Int4Weight, 48, 64, 32, zeros=True)
    projection = Projection(weight, torch.randn(48), torch.randn(48, 8))
    norm = Norm(1 + torch.randn(64) / 4, 1e-6)
    tolerance = 1e-5 if place == "cpu" else 2e-2
    for build, width in (("linear", 48), ("gated_linear", 24)):
        ours, theirs = (getattr(each, build)(projection, "gelu") for each in (backend, reference))
        for count in (5, LONG):
            rows, *rest = (torch.randn(count, size) for size in (64, width, 8))
            given = [backend.upload(each).to(backend.dtype) for each in (rows, *rest)]
            actual = ours(given[0], norm._replace(weight=backend.upload(norm.weight)), *given[1:])
            expected = theirs(rows, norm, *rest)
            torch.testing.assert_close(
                actual.float().cpu(), expected, atol=tolerance, rtol=tolerance
            )


def test_a_weight_is_tiled_and_dequantised_in_bounded_slices(place, monkeypatch):
    backend, weight, bias = (
        backend_at(place),
        random_weight(Int4Weight, 600, 64, 64),
        torch.randn(600),
    )
    monkeypatch.setattr(scaled_tiles, "_BYTES_AT_ONCE", 2 * 128 * 32)
    monkeypatch.setattr(scaled, "_SCRATCH_BYTES", 2 * 128 * 64 * backend.dtype.itemsize)
    dequantize, heights = scaled.dequantize, []

    def watched(weight, start, stop, scratch):
        heights.append(len(scratch))
        return dequantize(weight, start, stop, scratch)

    monkeypatch.setattr(scaled, "dequantize", watched)
    rows = torch.randn(LONG, 64).to(backend.dtype)
    actual = product_of(backend, weight, bias)(backend.upload(rows), None)
    assert_near(actual, rows.float() @ weight.dequantize().T + bias)
    assert heights == [256] * 3


def test_only_the_result_must_fit_float16(place):
    """Each split's sum is far beyond it, and so are the sums of codes."""
    backend, codes = backend_at(place, torch.float16), torch.full((16, 1024), 448.0)
    codes[:, 512:], codes[:, 0] = -448, 0
    weight = Fp8Weight.from_codes(
        codes.to(torch.float8_e4m3fn), torch.full((16, 1), 2.0**-10), None, torch.zeros(1024)
    )
    rows = backend.upload(torch.full((2, 1024), 4096.0, dtype=torch.float16))
    assert (product_of(backend, weight)(rows, None) == -1792).all()


def test_a_row_has_the_same_bits_each_time_whatever_pads_the_batch(place):
    backend = backend_at(place)
    product = product_of(backend, random_weight(Int4Weight, 16, 1024, 128))
    wide = backend.upload(torch.randn(9, 1027)).to(backend.dtype)
    wide[3], wide[4:] = 0, torch.nan
    alone, padded = product(wide[:3, 3:].contiguous(), None), product(wide[:, 3:], None)
    assert torch.equal(alone, padded[:3]) and not padded[3].any()
    with pytest.raises(ValueError, match=r"1024 inputs are expected, not \[9, 1027\]"):
        product(wide, None)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("outputs", "inputs", "programs"), [(4096, 4096, 384), (4096, 14336, 384), (28672, 4096, 224)]
)
def test_a_layer_of_llama_8b_fills_an_h100(outputs, inputs, programs):
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device="meta")
    weight = Int4Weight(codes, codes.new_empty(outputs, inputs // 128).half(), None, inputs, 128)
    product = ScaledProduct(weight, Projection(weight), codes.device, torch.float16, 132)
    grids = []
    with kernel_launches(lambda kernel, run, tensors: grids.append(run.keywords["grid"])):
        product(codes.new_empty(1, inputs).half(), None)
    assert torch.Size(grids[0]).numel() == programs


@pytest.mark.gpu
def test_a_head_of_more_than_2_to_the_31_bytes():
    backend, block = backend_at("gpu"), random_weight(ScaledInt8Weight, 1001, 8192, 8192)
    product = product_of(backend, ScaledInt8Weight.concat([block] * 263))
    for count in (2, LONG):
        rows = torch.randn(count, 8192, generator=torch.Generator().manual_seed(0)).half()
        actual = product(backend.upload(rows), None)
        assert_near(actual[:, -1001:], rows.float() @ block.dequantize().T)


@pytest.mark.interpreted
def test_on_the_fake_gpu_it_stays_quantised_and_no_call_needs_a_new_kernel():
    def launched(work):
        """Each launch, by all that Triton compiles a kernel anew for."""
        launches = []

        def note(kernel, run, tensors):
            names = inspect.signature(kernel.fn).parameters
            kept = {name for name in names if name not in kernel.kwargs["do_not_specialize"]}
            traits = [trait(name, run.keywords[name]) for name in sorted(kept)]
            launches.append((kernel.__name__, run.keywords["num_warps"], *traits))

        with kernel_launches(note):
            return work(), launches

    def trait(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16
        return value if name.isupper() or value is None else (value == 1, value % 16 == 0)

    projection = Projection(random_weight(Int4Weight, 256, 1024, 128, zeros=True))
    with fake_cuda() as gpu:
        backend = backend_at("gpu")
        linear, at_load = launched(lambda: backend.linear(projection))
        assert gpu.allocated == 256 * 1024 // 2 + 256 * 8 * (2 + 4)
        assert launched(lambda: backend.linear(projection))[1] == []
        numbers = torch.zeros(1 + 300 * 1024, dtype=backend.dtype, device=backend.device)
        for count in (1, 2, 16, 17, 33, 64, 65, 256, 300):
            rows = numbers[1 : 1 + count * 1024].view(count, -1)
            _, launches = launched(partial(linear, rows))
            assert 0 < len(launches) <= 2 and set(launches) <= set(at_load)
