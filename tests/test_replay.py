"""The CPU backend's recorded passes: the bits of the plain operations, from few calls."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.driving import random_draft
from tests.support.steps import SLOTS, random_step
from tests.support.thread_ranks import thread_ranks
from tgi_eagle.backends.base import Norm
from tgi_eagle.backends.cpu import CpuBackend, library, replay
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.lora import Adapter, LowRank
from tgi_eagle.layers.stack import DecoderStack

EXACT = {"atol": 0, "rtol": 0}


class Unrecorded(CpuBackend):
    def record(self, work):
        return work


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls into C: "replay", and each single kernel by its name."""
    counts, call, replay = Counter(), library.Kernels.call, library.Kernels.replay

    def counting_call(self, kernel, arguments):
        counts[kernel] += 1
        call(self, kernel, arguments)

    def counting_replay(self, *arguments):
        counts["replay"] += 1
        replay(self, *arguments)

    monkeypatch.setattr(library.Kernels, "call", counting_call)
    monkeypatch.setattr(library.Kernels, "replay", counting_replay)
    return counts


def steps(prefix_start):
    """Of different sizes, so that one recording must serve them all."""
    return [random_step(random.Random(seed), 16, prefix_start) for seed in range(3)]


def filled(cache):
    cache.entries.copy_(torch.linspace(-9, 9, cache.entries.numel()).sin().view_as(cache.entries))
    return cache


def random_adapter(target):
    updates = {}
    for name, (shape, _) in target.weights.stored.items():
        if name.startswith("model.layers.") and name.endswith("_proj.weight"):
            down, up = torch.randn(3, shape[1]) / 8, torch.randn(shape[0], 3) / 8
            updates[name.removesuffix(".weight")] = LowRank(down, up)
    return Adapter("random", updates)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("adapters", [0, 2])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_targets_pass(zoo, calls, family, adapters, ranks):
    target, batch = zoo.target(family), steps(0)
    spec, loaded = target.spec, [random_adapter(target) for _ in range(adapters)]
    for step in batch:
        step.adapters.copy_(torch.arange(3))
    embeddings = [torch.randn(len(step.tokens), spec.hidden_size) for step in batch]

    def run(make_backend):
        def run_rank(group):
            stack = DecoderStack(LayerLoader(spec, target.weights, make_backend(), group, loaded))
            cache = filled(stack.create_kv_cache(SLOTS))
            outputs = [
                stack.run(rows, step, cache, (4, 0, 2))
                for rows, step in zip(embeddings, batch, strict=True)
            ]
            return outputs, cache.entries

        with ThreadPoolExecutor(ranks) as threads:
            groups = thread_ranks(ranks) if ranks > 1 else [SINGLE_PROCESS]
            return list(threads.map(run_rank, groups))

    replayed = run(CpuBackend)
    collectives = 2 * len(spec.layers) if ranks > 1 else 0
    assert calls == {"replay": len(batch) * ranks * (1 + collectives)}
    torch.testing.assert_close(replayed, run(Unrecorded), **EXACT)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"fc_norm": False, "norm_output": False, "norm_before_residual": True},
        {"fc_norm": False, "norm_before_fc": True, "extra_input_norm": True, "final_norm": False},
        {"windows": (3, None, 7), "query_key_norms": True, "logit_scale": 0.3},
        {"drafter": "eagle1", "biases": ("fc", "qkv", "output", "mlp")},
    ],
    ids=str,
)
def test_a_drafts_passes(zoo, calls, config):
    target = zoo.target("qwen2_5_vl")
    draft = random_draft(target, **config)
    aux_width = len(draft.config.aux_layer_ids) * target.spec.hidden_size

    def run(backend):
        torch.manual_seed(0)
        tensors = draft.tensors_with_head(target)
        network = EagleNetwork(draft.config, tensors, target.decoder, backend, quantize=True)
        del calls["pack_integers"]  # loading is no part of a pass
        cache, outputs = filled(KVCache(draft.config.cache_shape, SLOTS)), []
        for queries, step in enumerate(steps(1), 1):
            rows = len(step.tokens)
            embeddings, parents = torch.randn(2, rows, draft.config.hidden_size)
            aux, query_rows = torch.randn(rows, aux_width), 3 * torch.arange(queries)
            outputs.append(network.extend(step, cache, embeddings, aux, query_rows))
            outputs.append(network.decode(step, cache, parents))
        return outputs, cache.entries

    replayed = run(CpuBackend())
    assert calls == {"replay": 6}
    torch.testing.assert_close(replayed, run(Unrecorded()), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_embedding_table_of_any_type(dtype):
    backend, table = CpuBackend(), torch.randn(9, 5).to(dtype)
    recorded = backend.record(lambda tokens: (backend.scale(backend.embed(table, tokens), 2.0),))
    for tokens in (torch.tensor([8]), torch.tensor([0, 3, 3])):
        assert torch.equal(recorded(tokens)[0], 2 * table[tokens].float())
    with pytest.raises(IndexError):
        recorded(torch.tensor([9]))


def test_all_layers_share_one_layers_scratch_memory(zoo, monkeypatch):
    monkeypatch.setattr(replay, "_scratch", replay._Scratch())
    target, step = zoo.target("llama"), steps(0)[0]
    spec, rows = target.spec, len(step.tokens)
    cache = filled(target.decoder.create_kv_cache(SLOTS))
    target.decoder(torch.randn(rows, spec.hidden_size), step, cache, (1, 2, 3))
    qkv, attended = (spec.heads + 2 * spec.kv_heads) * spec.head_dim, spec.heads * spec.head_dim
    floats = max(qkv, spec.intermediate_size) + attended + 2 * 15  # each padded to a cache line
    assert 0 < replay._scratch.size <= 4 * rows * floats


def test_a_pass_is_recorded_once_and_spares_what_is_still_needed():
    backend, recordings = CpuBackend(), []

    def work(first, second):
        recordings.append(1)
        kept = backend.scale(first, 2.0)
        total = backend.add(kept, second)
        return backend.add(total, total), backend.add(total, kept)

    recorded = backend.record(work)
    for count in (1, 70, 3):
        first, second = torch.randn(2, count, 5)
        given = (first.clone(), second.clone())
        total = 2 * first + second
        torch.testing.assert_close(recorded(*given), (total + total, total + 2 * first), **EXACT)
        torch.testing.assert_close(given, (first, second), **EXACT)
    assert len(recordings) == 1
    for wrong in (torch.zeros(4, 5), torch.zeros(3, 6), torch.zeros(5, 3).T, second.double()):
        with pytest.raises(ValueError, match="the kernels need"):
            recorded(first, wrong)


@pytest.mark.parametrize(
    "operation",
    [
        lambda backend, step, rows: rows + 1,
        lambda backend, step, rows: torch.relu(rows),
        lambda backend, step, rows: backend.scale(rows, len(rows)),
        lambda backend, step, rows: backend.scale(rows, rows.shape[0]),
        lambda backend, step, rows: backend.scale(rows, step.page_size),
        lambda backend, step, rows: backend.scale(rows, 2.0 if rows else 3.0),
        lambda backend, step, rows: backend.scale(rows, 2.0 if rows == 0 else 3.0),
        lambda backend, step, rows: backend.add(rows, torch.ones(4, 4)),
        lambda backend, step, rows: backend.add(torch.ones(4, 4), rows),
        lambda backend, step, rows: backend.norm(rows, Norm(rows, 1e-6)),
        lambda backend, step, rows: backend.eager(torch.relu, backend.scale(rows, 2.0)),
        lambda backend, step, rows: rows,
        lambda backend, step, rows: torch.ones(4, 4),
    ],
)
def test_what_a_replay_could_not_repeat_is_an_error(operation):
    backend = CpuBackend()
    recorded = backend.record(lambda step, rows: (operation(backend, step, rows),))
    with pytest.raises(TypeError, match=r"recorded pass|the pass|Symbol"):
        recorded(steps(0)[0], torch.ones(4, 4))
