"""The compiled kernels against the reference backend, for each build that this processor runs."""

import ctypes
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import get_args

import pytest
import torch

from tests.support.steps import SLOTS, random_step
from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Activation, AttentionSpec, Norm, Projection, Rotation
from tgi_eagle.backends.cpu import CpuBackend, library
from tgi_eagle.backends.reference import ReferenceBackend, visible_slots
from tgi_eagle.backends.weight_types import DenseWeight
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


def projection(outputs, inputs, dtype=torch.bfloat16, activation=None):
    outputs *= 2 if activation else 1
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return Projection(DenseWeight(weight), torch.randn(outputs).to(dtype))


def both(backend, activation, layer):
    if activation is None:
        return backend.linear(layer), REFERENCE.linear(layer)
    return backend.gated_linear(layer, activation), REFERENCE.gated_linear(layer, activation)


@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 33), (64, 48), (101, 130)])
def test_linear_layers(backend, outputs, inputs, dtype, activation):
    weight, bias, _ = projection(outputs, inputs, dtype, activation)
    lora_up = (torch.randn(len(bias), 3) / 4).to(dtype)
    ours, reference = both(backend, activation, Projection(weight, bias, lora_up))
    for count in [*range(18), 131]:
        norm = Norm(torch.randn(inputs), 1e-5, torch.randn(inputs) if count % 2 else None)
        rows, residual = torch.randn(count, inputs), torch.randn(count, outputs)
        torch.testing.assert_close(ours(rows), reference(rows), **CLOSE)
        given = {"norm": norm, "residual": residual, "lora_rows": torch.randn(count, 3)}
        torch.testing.assert_close(ours(rows, **given), reference(rows, **given), **CLOSE)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_over_their_whole_range(backend, activation):
    identity = Projection(DenseWeight(torch.ones(1, 1)))
    ours, reference = backend.linear(identity, activation), REFERENCE.linear(identity, activation)
    extremes = torch.tensor([-1e9, 1e9, torch.nan])
    rows = torch.cat([torch.linspace(-120, 120, 4001), extremes])[:, None]
    torch.testing.assert_close(ours(rows), reference(rows), atol=1e-6, rtol=1e-6, equal_nan=True)


def test_a_weight_that_no_kernel_would_read_rightly_is_refused(backend):
    class Unknown(DenseWeight):
        pass

    with pytest.raises(SetupError, match="no kernel for Unknown"):
        backend.linear(Projection(Unknown(torch.ones(2, 2))))


def test_operations_on_rows(backend):
    rows, others = torch.randn(2, 70, 21)
    ids = torch.randint(3, (70,))
    for name, arguments in {
        "take": (rows, ids),
        "columns": (rows, 2, 19),
        "concat": ([rows, others[:, :0], others],),
        "add": (rows, others),
        "scale": (rows, 0.3),
        "mask_columns": (rows, ids, torch.randint(3, (21,))),
    }.items():
        assert torch.equal(getattr(backend, name)(*arguments), getattr(REFERENCE, name)(*arguments))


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
    gate_up = projection(150, 200, activation="silu")
    rows, norm = torch.randn(140, 200), Norm(torch.randn(200), 1e-6)
    serial = CpuBackend(request.node.callspec.params["backend"], threads=1)
    one_by_one = serial.gated_linear(gate_up, "silu")
    alone = torch.cat([one_by_one(row[None], norm) for row in rows])
    layer = backend.gated_linear(gate_up, "silu")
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


@pytest.mark.parametrize("window", [None, 5, 130])
@pytest.mark.parametrize("length", [125, 128, 129, 254, 400])
def test_long_contexts_give_the_same_bits_in_any_step_on_any_threads(backend, length, window):
    """The kernel cuts the keys into segments of 128, which a tree may straddle."""
    spec, tree, depth = AttentionSpec(6, 2, 24, 0.4, window), Tree(0), 6
    path = [0]
    for _ in range(depth):
        tree.add(path[-1], 1)
        path.append(tree.add(path[-1], 2))
    table = PageTable(16, random.Random(length).sample(range(30), 30))
    qkv = torch.randn(length + len(tree) - 1, 10 * 24)
    on_path = [*range(length), *(length - 1 + node for node in path[1:])]

    def attend(candidate, cache, start, rows, has_tree=False):
        builder = StepBuilder()
        builder.add_chain(
            table, linear_layout, start, [0] * (length - start if has_tree else len(rows))
        )
        if has_tree:
            builder.add_nodes(table, linear_layout, length - 1, tree, first=1)
        step = builder.build()
        rotation = Rotary(plain_frequencies(100.0, 24))(step.rotary_positions, True)
        return candidate.attention(step, cache)(rows.clone(), 0, spec, rotation)

    cache = KVCache(KVCacheShape(1, 2, 24), 480)
    expected = attend(REFERENCE, cache, 0, qkv[on_path])
    chain = attend(backend, cache, 0, qkv[on_path])
    torch.testing.assert_close(chain, expected, **CLOSE)
    for threads in (1, 5):
        other = CpuBackend(backend.instruction_set, threads)
        nodes = attend(other, cache, length - 1, qkv[length - 1 :], has_tree=True)
        assert torch.equal(nodes[path], chain[length - 1 :])
        for position in range(length - 1, length + depth):
            alone = attend(other, cache, position, qkv[on_path[position], None])
            assert torch.equal(alone[0], chain[position])


def test_many_threads_attend_in_waves_to_the_same_bits(backend):
    """The results of this step's segments take 7 MB, which is more than one wave."""
    builder, spec = StepBuilder(), AttentionSpec(8, 4, 256, 0.06)
    builder.add_chain(PageTable(16, list(range(430))), linear_layout, 6800, [0] * 16)
    step, qkv = builder.build(), torch.randn(16, 16 * 256)
    cache = KVCache(KVCacheShape(1, 4, 256), 430 * 16)
    cache.entries.normal_()
    rotation = Rotary(plain_frequencies(100.0, 256))(step.rotary_positions)
    serial, parallel = (
        CpuBackend(backend.instruction_set, threads).attention(step, cache)(
            qkv.clone(), 0, spec, rotation
        )
        for threads in (1, 5)
    )
    assert torch.equal(serial, parallel)


@pytest.mark.parametrize("seed", range(12))
def test_a_towers_attention_in_any_windows_and_slices(backend, seed):
    rng = random.Random(seed)
    heads, head_dim = rng.choice([1, 3]), rng.choice([2, 8, 64, 72, 80])
    cu_seqlens = [0, *accumulate(rng.choice([1, 4, 64, 64, 150]) for _ in range(seed % 5 + 1))]
    rows = cu_seqlens[-1]
    qkv, angles = 2 * torch.randn(rows, 3 * heads * head_dim), torch.randn(rows, head_dim // 2)

    def attended(candidate, size):
        attention = candidate.encoder_attention(rows, heads, head_dim)
        slices = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
        for own in slices:
            rotation = Rotation(angles[own].cos(), angles[own].sin()) if seed % 2 else None
            attention.store(qkv[own], own.start, rotation)
        return torch.cat([attention.attend(own.start, own.stop, cu_seqlens) for own in slices])

    whole = attended(backend, rows)
    assert torch.equal(attended(backend, 37), whole)
    for size in (rows, 37):
        torch.testing.assert_close(whole, attended(REFERENCE, size), **CLOSE)


def test_a_towers_attention_refuses_rows_that_it_does_not_have(backend):
    attention = backend.encoder_attention(8, 1, 4)
    for misuse in (
        lambda: attention.store(torch.zeros(4, 12), 5),
        lambda: attention.attend(0, 9, [0, 8]),
        lambda: attention.attend(0, 8, [0, 7]),
        lambda: attention.attend(0, 8, [0, 9, 8]),
    ):
        with pytest.raises(IndexError):
            misuse()


def test_a_variable_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("TGI_EAGLE_INSTRUCTION_SET", "baseline")
    assert create_backend("cpu").instruction_set == "baseline"
    monkeypatch.setenv("TGI_EAGLE_INSTRUCTION_SET", "mmx")
    with pytest.raises(SetupError, match=r"is 'mmx', but here it can be .*baseline"):
        create_backend()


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
    assert torch.equal(backend.embed(table, rows), table[rows].float())
    for outside in (-1, 9):
        with pytest.raises(IndexError):
            backend.embed(table, torch.tensor([outside]))


def test_without_compiled_kernels_the_reference_backend_serves_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(library, "EXTENSION_SUFFIXES", [".absent"])
    with caplog.at_level(logging.WARNING):
        assert create_backend().name == "reference"
    assert "install a C++ compiler" in caplog.text
    with pytest.raises(SetupError, match="not compiled"):
        create_backend("cpu")


def test_a_kv_cache_that_does_not_fit_the_step_or_the_layer_is_refused(backend):
    step = random_step(random.Random(0), 16, 0)
    qkv, spec = torch.randn(len(step.tokens), 3 * 16), AttentionSpec(1, 1, 16, 1.0)
    rotation = Rotary(plain_frequencies(100.0, 16))(step.rotary_positions)
    with pytest.raises(IndexError, match="pages that the KV cache does not have"):
        backend.attention(step, KVCache(KVCacheShape(1, 1, 16), 16))
    for shape, layer in ((KVCacheShape(1, 1, 16), 1), (KVCacheShape(1, 1, 8), 0)):
        with pytest.raises(IndexError, match="not made for this network"):
            backend.attention(step, KVCache(shape, SLOTS))(qkv, layer, spec, rotation)


@pytest.mark.parametrize("change", ["swapped fields", "new field", "signature", "older build"])
def test_a_build_from_other_source_is_refused(monkeypatch, change):
    if change == "signature":
        monkeypatch.setitem(library.SIGNATURES, "scale", "PqqdP")
    elif change == "older build":  # like those, this library has no `eagle_interface`
        monkeypatch.setattr(library, "_path", lambda name: torch._C.__file__)
    else:
        first, second, *rest = library.PackedLinear._fields_
        fields = [second, first, *rest]
        if change == "new field":
            fields = [first, second, *rest, ("zeros", ctypes.c_void_p)]
        edited = type("PackedLinear", (ctypes.Structure,), {"_fields_": fields})
        monkeypatch.setattr(library, "STRUCTURES", (edited, *library.STRUCTURES[1:]))
    part = "scale" if change == "signature" else "PackedLinear"
    with pytest.raises(SetupError, match=f"{part} differs.*reinstall tgi-eagle"):
        create_backend("cpu")
