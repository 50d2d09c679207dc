"""The compiled kernels against the reference backend, for each build that this processor runs."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.steps import SLOTS, random_step
from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import AttentionSpec, Norm, Projection
from tgi_eagle.backends.cpu import CpuBackend, library
from tgi_eagle.backends.reference import ReferenceBackend, visible_slots
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache, KVCacheShape
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.layers.rotary import Rotary, plain_frequencies

REFERENCE = ReferenceBackend()
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


@pytest.fixture(params=library.instruction_sets())
def backend(request):
    torch.manual_seed(0)
    return CpuBackend(request.param, threads=3)


def projection(outputs, inputs, dtype=torch.bfloat16, bias=True):
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return Projection(weight, torch.randn(outputs).to(dtype) if bias else None)


def both(backend, activation, gate, up):
    if activation is None:
        return backend.linear(gate), REFERENCE.linear(gate)
    return backend.gated_linear(gate, up, activation), REFERENCE.gated_linear(gate, up, activation)


@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 33), (64, 48), (101, 130)])
def test_linear_layers(backend, outputs, inputs, dtype, activation):
    gate, up = projection(outputs, inputs, dtype), projection(outputs, inputs, dtype, bias=False)
    ours, reference = both(backend, activation, gate, up)
    norm = Norm(torch.randn(inputs), 1e-5)
    for count in [*range(18), 131]:
        rows, residual = torch.randn(count, inputs), torch.randn(count, outputs)
        torch.testing.assert_close(ours(rows), reference(rows), **CLOSE)
        given = (rows, norm, residual)
        torch.testing.assert_close(ours(*given), reference(*given), **CLOSE)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_over_their_whole_range(backend, activation):
    gate, up = Projection(torch.ones(1, 1)), Projection(torch.zeros(1, 1), torch.ones(1))
    ours, reference = both(backend, activation, gate, up)
    extremes = torch.tensor([-1e9, 1e9, torch.nan])
    rows = torch.cat([torch.linspace(-120, 120, 4001), extremes])[:, None]
    torch.testing.assert_close(ours(rows), reference(rows), atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_drafts_weights_take_eight_bits_and_lose_about_one_part_in_a_hundred(backend, activation):
    coarse, reference = both(
        backend.for_drafts(), activation, projection(101, 130), projection(101, 130)
    )
    rows = torch.randn(11, 130)
    assert 1e-4 < (coarse(rows) - reference(rows)).norm() / reference(rows).norm() < 0.012


def test_a_nan_in_one_node_does_not_reach_its_siblings(backend):
    builder, table, tree = StepBuilder(), PageTable(16, [0]), Tree(0)
    tree.add(0, 1)
    tree.add(0, 2)
    builder.add_chain(table, linear_layout, 0, [0])
    builder.add_nodes(table, linear_layout, 0, tree, first=1)
    step, qkv = builder.build(), torch.randn(3, 3 * 16)
    qkv[1] = torch.nan
    attention = backend.attention(step, KVCache(KVCacheShape(1, 1, 16), 16))
    rotation = Rotary(plain_frequencies(100.0, 16))(step.rotary_positions)
    attended = attention(qkv, 0, AttentionSpec(1, 1, 16, 1.0), rotation)
    assert attended.isnan().any(1).tolist() == [False, True, False]


def test_a_row_is_the_same_whatever_its_neighbours_and_the_threads(backend, request):
    gate, up = projection(150, 200), projection(150, 200)
    rows, norm = torch.randn(140, 200), Norm(torch.randn(200), 1e-6)
    serial = CpuBackend(request.node.callspec.params["backend"], threads=1)
    one_by_one = serial.gated_linear(gate, up, "silu")
    alone = torch.cat([one_by_one(row[None], norm) for row in rows])
    layer = backend.gated_linear(gate, up, "silu")
    for count in [*range(1, 20), 140]:
        assert torch.equal(layer(rows[:count], norm), alone[:count])


def test_several_callers_may_share_the_threads(backend):
    layer, rows = backend.linear(projection(300, 64)), torch.randn(9, 64)
    expected = layer(rows)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: torch.equal(layer(rows), expected), range(2000)))


@pytest.mark.parametrize("seed", range(40))
def test_attention_on_random_trees_windows_spans_and_pages(backend, seed):
    rng = random.Random(seed)
    kv_heads, head_dim = rng.choice([1, 2]), rng.choice([2, 12, 64, 80, 128])
    norms = [Norm(torch.randn(head_dim), 1e-6) if seed % 2 else None for _ in "qk"]
    heads, window = kv_heads * rng.choice([1, 2, 3, 4, 7]), rng.choice([None, 1, 3, 17])
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *norms)
    step = random_step(rng, rng.choice([1, 5, 16]), prefix_start=rng.choice([0, 1]))
    rows = len(step.tokens)
    query_rows = torch.tensor(sorted(rng.sample(range(rows), 3))) if seed % 3 == 0 else None
    qkv = torch.randn(rows, (heads + 2 * kv_heads) * head_dim)
    rotation = Rotary(plain_frequencies(100.0, head_dim))(step.rotary_positions)
    entries = torch.randn(2, 2, kv_heads, SLOTS + 1, head_dim)

    results = []
    for candidate in (backend, REFERENCE):
        cache = KVCache(KVCacheShape(2, kv_heads, head_dim), SLOTS)
        cache.entries.copy_(entries)
        attended = candidate.attention(step, cache, query_rows)(qkv.clone(), 1, spec, rotation)
        results.append((attended, cache.entries))
    torch.testing.assert_close(*results, **CLOSE)


def test_the_visibility_rule_by_example():
    builder, table, tree = StepBuilder(), PageTable(4, [5, 2]), Tree(0)
    tree.add(0, 1)
    tree.add(tree.add(0, 2), 3)
    builder.add_chain(table, linear_layout, 0, [0] * 4, bidirectional=[range(1, 3)])
    builder.add_nodes(table, linear_layout, 3, tree, first=1)
    step = builder.build()
    assert [visible_slots(step, row, None).tolist() for row in range(7)] == [
        [20],
        [20, 21, 22],
        [20, 21, 22],
        [20, 21, 22, 23],
        [20, 21, 22, 23, 8],
        [20, 21, 22, 23, 9],
        [20, 21, 22, 23, 9, 10],
    ]
    assert visible_slots(step, 6, window=3).tolist() == [23, 9, 10]


@pytest.mark.parametrize(
    "rows", [torch.zeros(2, 7), torch.zeros(2, 8).double(), torch.zeros(8, 2).T]
)
def test_tensors_that_the_kernels_would_misread_are_refused(backend, rows):
    with pytest.raises(ValueError, match=r"contiguous torch\.float32"):
        backend.linear(projection(4, 8))(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_taking_rows_of_a_table(backend, dtype):
    table, rows = torch.randn(9, 21).to(dtype), torch.tensor([8, 0, 3, 3])
    assert torch.equal(backend.take(table, rows), table[rows].float())
    for outside in (-1, 9):
        with pytest.raises(IndexError):
            backend.take(table, torch.tensor([outside]))


def test_without_compiled_kernels_the_reference_backend_serves_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(library, "EXTENSION_SUFFIXES", [".absent"])
    with caplog.at_level(logging.WARNING):
        assert create_backend().name == "reference"
    assert "install a C++ compiler" in caplog.text
    with pytest.raises(SetupError, match="not compiled"):
        create_backend("cpu")
