"""Integer products, on each build: exact sums that never overflow, and the error of rounding."""

import numpy as np
import pytest
import torch

from tgi_eagle.backends.base import Norm, Projection
from tgi_eagle.backends.cpu import CpuBackend, library
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Int16Weight

REFERENCE = ReferenceBackend()
ERRORS = {Int16Weight: 5e-4, Int8Weight: 0.015}  # relative, of a product of normal numbers
each_type = pytest.mark.parametrize("kind", ERRORS)


@pytest.fixture(params=library.instruction_sets())
def backend(request):
    torch.manual_seed(0)
    return CpuBackend(request.param, threads=3)


def int16_codes(group):
    """A row's rounding, as quantize.h states it. Returns the codes and their scale."""
    coarse = np.float32(1024) / np.abs(group).max()
    bound = np.sqrt(np.float32((((np.abs(group) * coarse).astype(np.int64) + 1) ** 2).sum()))
    factor = np.float32(32_700) / bound * coarse
    return np.rint(group * factor).astype(np.int64), np.float32(1) / factor


def int8_codes(group):
    index = np.arange(len(group))
    inner = index % 64
    group = np.where(np.bitwise_count(inner & inner >> 3) % 2, -group, group)
    for step in (1, 2, 4, 8, 16, 32):
        group = group[index ^ step] + np.where(index & step, -group, group)
    factor = np.float32(127) / np.abs(group).max()
    return np.rint(group * factor).astype(np.int64), np.float32(1) / factor


def extremes(count, width, seed):
    """Rows whose norms come close to the limit, or whose outliers dwarf the rest."""
    rng = np.random.default_rng(seed)
    signs, spike = rng.choice([-1.0, 1.0], width), np.arange(width) == rng.integers(width)
    shapes = [
        np.ones(width),
        signs,
        spike * 1.0,
        signs + 1e6 * spike,
        signs * (np.arange(width) < 4),
        rng.normal(size=width),
        rng.standard_cauchy(width) ** 3,
        signs * rng.uniform(0.99, 1, width),
    ]
    shapes = [shape / np.abs(shape).max() for shape in shapes]
    rows = [(-1) ** (i // 8) * shapes[i % 8] * 10 ** rng.uniform(-12, 12) for i in range(count)]
    return torch.tensor(np.array(rows), dtype=torch.float32)


@each_type
@pytest.mark.parametrize("width", [64, 192, 768, 1024])
@pytest.mark.parametrize("seed", range(4))
def test_sums_are_exact_even_for_a_row_that_equals_its_weight(backend, kind, width, seed):
    """Parallel vectors have the largest product. The oracle adds in 64 bits."""
    rows = extremes(37, width, seed)
    weight = kind.quantize(rows, width)
    round_row = int16_codes if kind is Int16Weight else int8_codes
    codes, scales = map(np.array, zip(*map(round_row, rows.numpy()), strict=True))
    weights = weight.codes.numpy().astype(np.int64)
    assert (np.abs(codes) @ np.abs(weights).T).max() < 2**31  # so no partial sum overflows either
    sums = codes @ weights.T
    assert kind is Int8Weight or sums.max() > 0.98 * 2**31
    expected = sums.astype(np.float32) * weight.scales.numpy().T * scales[:, None]
    assert np.array_equal(backend.linear(Projection(weight))(rows).numpy(), expected)


@each_type
@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"),
    [(9, 1, 64), (17, 33, 192), (64, 448, 192), (101, 1100, 768)],
)
def test_layers_are_close_to_float32(backend, kind, gate, outputs, inputs, group_size):
    values = torch.randn(outputs * (2 if gate else 1), inputs) * inputs**-0.5
    dense = Projection(
        DenseWeight(values), torch.randn(len(values)), torch.randn(len(values), 3) / 4
    )
    rounded = dense._replace(weight=kind.quantize(values, group_size))
    ours = backend.gated_linear(rounded, gate) if gate else backend.linear(rounded)
    reference = REFERENCE.gated_linear(dense, gate) if gate else REFERENCE.linear(dense)
    assert ours(torch.zeros(0, inputs)).shape == (0, outputs)
    for count in [*range(1, 19), 33, 300]:
        rows = torch.randn(count, inputs)
        norm = Norm(torch.randn(inputs), 1e-5, torch.randn(inputs) if count % 2 else None)
        given = [norm, torch.randn(count, outputs), torch.randn(count, 3)]
        for arguments in ([], given):
            expected = reference(rows, *arguments)
            assert (ours(rows, *arguments) - expected).norm() < ERRORS[kind] * expected.norm()


@each_type
def test_a_row_is_the_same_whatever_its_neighbours_and_the_threads(backend, kind):
    gate_up = Projection(kind.quantize(torch.randn(300, 500), 192))
    rows, norm = torch.randn(290, 500), Norm(torch.randn(500), 1e-6)
    rows[1::3] *= 1e9
    serial = CpuBackend(backend.instruction_set, threads=1).gated_linear(gate_up, "silu")
    alone = torch.cat([serial(row[None], norm) for row in rows])
    layer = backend.gated_linear(gate_up, "silu")
    for count in [*range(1, 36), 290]:
        assert torch.equal(layer(rows[:count], norm), alone[:count])


@each_type
def test_a_row_that_is_zero_huge_or_not_finite_concerns_no_other(backend, kind):
    values, rows = torch.randn(40, 200) / 100, torch.randn(7, 200)
    layer = backend.linear(Projection(kind.quantize(values, 64)))
    sound = layer(rows)
    rows[1, 5], rows[2, 199] = torch.nan, -torch.inf
    rows[3], rows[4], rows[5] = 0, 1e-44, rows[5] * 2.0**110
    result = layer(rows)
    assert result[1:3].isnan().all() and not result[3:5].any()
    assert torch.equal(result[5], sound[5] * 2.0**110) and torch.equal(result[::6], sound[::6])


def test_an_outlier_does_not_drown_the_other_inputs_of_its_int8_group(backend):
    values, rows = torch.randn(64, 64), torch.randn(50, 64)
    values[:, 7], rows[:, 7] = 0, 100
    layer = backend.linear(Projection(Int8Weight.quantize(values, 64)))
    plainly_rounded = (rows * 1.27).round() / 1.27 @ values.T
    exact = rows @ values.T
    assert (layer(rows) - exact).norm() < 0.5 * (plainly_rounded - exact).norm()
