"""Products with scaled weights, on each build, against `dequantize()` in float64."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Norm, Projection
from tgi_eagle.backends.cpu import CpuBackend, library
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight
from tgi_eagle.core.options import ModelOptions

REFERENCE = ReferenceBackend()
KINDS = (Int4Weight, ScaledInt8Weight, Fp8Weight)
# Each has a kernel of its own: a type, and whether the rows are rounded to int16.
ARITHMETICS = [(kind, False) for kind in KINDS] + [(Int4Weight, True), (ScaledInt8Weight, True)]
ERRORS = {True: 6e-5, False: 1e-6}  # relative, of a product of normal numbers
# Outputs, inputs, the group's size, the scales' type, and whether it has zeros and is scattered.
SHAPES = [
    (9, 1, 32, torch.float16, False, False),
    (70, 608, 32, torch.float16, False, False),
    (33, 330, 32, torch.bfloat16, True, False),
    (64, 576, 128, torch.float32, True, False),
    (17, 500, 96, torch.float16, True, True),
    (40, 300, 128, torch.bfloat16, False, True),
    (35, 1100, 352, torch.float16, True, False),
    (101, 960, 960, torch.float32, False, False),
]
each_arithmetic = pytest.mark.parametrize(("kind", "rounds_rows"), ARITHMETICS)


@pytest.fixture(params=library.instruction_sets())
def build(request):
    torch.manual_seed(0)
    return request.param


@cache
def random_weight(kind, outputs, inputs, size, dtype, has_zeros=False, is_scattered=False):
    generator = torch.Generator().manual_seed(inputs)
    groups = -(-inputs // size)

    def random_codes(width):
        codes = torch.randint(
            16 if kind is Int4Weight else 256, (outputs, width), generator=generator
        )
        if kind is Fp8Weight:
            codes[codes % 128 == 127] = 0  # NaN
        return codes.to(torch.uint8).view(torch.int8 if kind is ScaledInt8Weight else torch.uint8)

    zeros = random_codes(groups) if has_zeros and kind is not Fp8Weight else None
    scales = torch.randn(outputs, groups, generator=generator) * inputs**-0.5
    scales /= 5 if kind is Int4Weight else 90
    order = torch.randperm(inputs, generator=generator) if is_scattered else torch.arange(inputs)
    return kind.from_codes(random_codes(inputs), scales.to(dtype), zeros, order // size)


@each_arithmetic
def test_products_match_float64(build, kind, rounds_rows):
    backend = CpuBackend(build, 1, rounds_rows)
    for shape in SHAPES:
        weight = random_weight(kind, *shape)
        layer, rows = backend.linear(Projection(weight)), torch.randn(14, weight.inputs)
        expected = rows.double() @ weight.dequantize().double().T
        assert layer(rows[:0]).shape == (0, shape[0])
        for count in (1, 2, 3, 7, 14):
            error = layer(rows[:count]) - expected[:count]
            assert error.norm() < ERRORS[rounds_rows] * expected[:count].norm(), (shape, count)


@each_arithmetic
def test_the_norm_bias_lora_gate_and_residual_are_fused(build, kind, rounds_rows):
    backend = CpuBackend(build, 1, rounds_rows)
    for outputs, inputs, *rest in SHAPES[2:5]:
        weight = random_weight(kind, 2 * outputs, inputs, *rest)
        projection = Projection(weight, torch.randn(2 * outputs), torch.randn(2 * outputs, 3) / 4)
        for prepare, width in (("linear", 2 * outputs), ("gated_linear", outputs)):
            ours = getattr(backend, prepare)(projection, "silu")
            reference = getattr(REFERENCE, prepare)(projection, "silu")
            for count in (2, 15):
                norm = Norm(torch.randn(inputs), 1e-5, torch.randn(inputs) if count % 2 else None)
                given = torch.randn(count, inputs), norm, torch.randn(count, width)
                lora_rows = torch.randn(count, 3)
                expected = reference(*given, lora_rows)
                error = ours(*given, lora_rows) - expected
                assert error.norm() < 2 * ERRORS[rounds_rows] * expected.norm()


@each_arithmetic
def test_a_row_is_the_same_whatever_its_neighbours_and_the_threads(build, kind, rounds_rows):
    for shape in (SHAPES[1], SHAPES[4], SHAPES[6]):
        projection = Projection(random_weight(kind, *shape))
        rows = torch.randn(150, shape[1])
        rows[1::3] *= 1e9
        serial = CpuBackend(build, 1, rounds_rows).linear(projection)
        alone = torch.cat([serial(row[None]) for row in rows])
        layer = CpuBackend(build, 3, rounds_rows).linear(projection)
        for count in [*range(1, 15), 25, 150]:
            assert torch.equal(layer(rows[:count]), alone[:count]), (shape, count)


@pytest.mark.parametrize(
    ("kind", "least", "most", "dtype"),
    [(Int4Weight, 0, 15, torch.uint8), (ScaledInt8Weight, -128, 127, torch.int8)],
)
def test_the_largest_sums_are_exact(build, kind, least, most, dtype):
    """Every code is as far as it can be from its zero, and every input is the largest."""
    ends = torch.tensor([[least], [most]], dtype=dtype)
    for zeros in (None, ends, ends.flip(0)):
        weight = kind.from_codes(ends.repeat(1, 1024), torch.ones(2, 1), zeros, torch.zeros(1024))
        layer = CpuBackend(build, 1).linear(Projection(weight))
        for count in (1, 2, 4, 13):
            rows = torch.full((count, 1024), 32767.0)
            rows[1::2] *= -1
            assert torch.equal(layer(rows).double(), rows.double() @ weight.dequantize().double().T)


def test_an_outlier_costs_only_its_own_span_its_precision(build):
    weight = random_weight(Int4Weight, *SHAPES[1])
    weight = replace(weight, scales=weight.scales * (torch.arange(19) >= 8))
    layer, rows = CpuBackend(build, 1).linear(Projection(weight)), torch.randn(3, 608)
    sound = layer(rows)
    rows[:, 255] = 1e9
    assert torch.equal(layer(rows), sound)


@each_arithmetic
@pytest.mark.parametrize("count", [4, 13])
def test_a_row_that_is_zero_huge_or_not_finite_concerns_no_other(build, kind, rounds_rows, count):
    layer = CpuBackend(build, 1, rounds_rows).linear(Projection(random_weight(kind, *SHAPES[2])))
    rows = torch.randn(count, 330)
    sound = layer(rows)
    rows[1, 5], rows[2, 329] = torch.nan, -torch.inf
    result = layer(rows)
    assert not result[1:3].isfinite().any()
    assert torch.equal(result[0], sound[0]) and torch.equal(result[3:], sound[3:])
    rows[1], rows[2], rows[3] = 0, 1e-44, rows[3] * 2.0**100
    result = layer(rows)
    assert not result[1].any() and result[2].abs().max() < 1e-37
    assert torch.equal(result[0], sound[0]) and torch.equal(result[3], sound[3] * 2.0**100)


def test_every_fp8_code_is_widened_exactly(build):
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[:, 3] = torch.arange(256)
    weight = Fp8Weight.from_codes(codes, torch.ones(256, 1), None, torch.zeros(32))
    layer = CpuBackend(build, 1).linear(Projection(weight))
    for count in (1, 9):
        expected = weight.dequantize()[:, 3].expand(count, -1)
        assert expected[0].isnan().sum() == 2 and expected[0, 1] == 2**-9
        torch.testing.assert_close(
            layer(torch.ones(count, 32)), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_scales_are_widened_exactly(build, dtype):
    bits = torch.cat([torch.arange(0, 1 << 16, 61), torch.tensor([1, 0x3FF, 0x400, 0x7C00])])
    scales = bits.to(torch.int16).view(dtype)[:, None]
    weight = Int4Weight.from_codes(
        torch.full((len(bits), 1), 9, dtype=torch.uint8), scales, None, torch.zeros(1)
    )
    taken = CpuBackend(build, 1).linear(Projection(weight)).weights_of(torch.arange(len(bits)))
    torch.testing.assert_close(taken, scales.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_weight_gives_back_its_rows(build, kind):
    backend = CpuBackend(build, 3)
    for shape in SHAPES:
        weight, outputs = random_weight(kind, *shape), torch.randperm(shape[0])
        layer = backend.linear(Projection(weight))
        assert torch.equal(layer.weights_of(outputs), weight.dequantize()[outputs])
    for outside in (-1, shape[0]):
        with pytest.raises(IndexError, match="outside the table"):
            layer.weights_of(torch.tensor([0, outside]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_pass_gives_the_same_bits(kind):
    backend = CpuBackend()
    layer = backend.linear(Projection(random_weight(kind, *SHAPES[4])))

    def work(tokens):
        return (layer(layer.weights_of(tokens)),)

    recorded = backend.record(work)
    for tokens in (torch.tensor([3]), torch.arange(17)):
        assert torch.equal(recorded(tokens)[0], work(tokens)[0])


@pytest.mark.parametrize(
    ("kind", "size", "dtype", "has_zeros", "bits"),
    [
        (Int4Weight, 32, torch.float16, False, 4.5),
        (Int4Weight, 128, torch.bfloat16, True, 4 + 24 / 128),
        (ScaledInt8Weight, 1024, torch.float32, False, 8 + 32 / 1024),
        (Fp8Weight, 128, torch.float32, False, 8.25),
    ],
)
def test_weights_stay_at_their_size(build, kind, size, dtype, has_zeros, bits):
    backend = CpuBackend(build, 1)
    backend.linear(Projection(random_weight(kind, 64, 2048, size, dtype, has_zeros)))
    assert backend.packed_bytes == 64 * 2048 * bits / 8


@pytest.mark.parametrize("name", [None, "cpu"])
def test_a_given_dtype_keeps_the_rows_in_float32(name, monkeypatch):
    monkeypatch.setattr("tgi_eagle.backends.device_kind", lambda name: "cpu")
    projection, rows = (
        Projection(random_weight(Int4Weight, *SHAPES[1])),
        torch.ones(1, 608).cumsum(1),
    )
    results = [CpuBackend(rounds_rows=each).linear(projection)(rows) for each in (True, False)]
    assert not torch.equal(*results)
    for dtype, expected in zip((None, "float32"), results, strict=True):
        backend = create_backend(name, ModelOptions(dtype=dtype))
        assert torch.equal(backend.linear(projection)(rows), expected)


def test_a_malformed_weight_never_reaches_the_kernels():
    weight = random_weight(Int4Weight, *SHAPES[4])
    for change, message in [
        ({"group_size": 48}, "whole blocks"),
        ({"inputs": 1000}, "whole blocks"),
        ({"scales": weight.scales[:, 1:]}, "scales"),
        ({"scales": weight.scales.double()}, "scales"),
        ({"zeros": weight.zeros[1:]}, "zeros"),
        ({"input_ids": weight.input_ids + 1}, "input_ids"),
        ({"input_ids": weight.input_ids[:-1]}, "input_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            CpuBackend().linear(Projection(replace(weight, **change)))
