"""The whole engine on the cuda backend: padded graphs, and trees and choices made on the device."""

import gc
import math
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import EOS_IDS, FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.driving import add, answer, finish, make_engine, make_request, token_ids
from tests.support.gpu import cuda_target
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import build_engine
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.engine.request import Watermark
from tgi_eagle.loading.target import load_target

SAMPLINGS = [
    {},
    {"seed": 7, "temperature": 0.7},
    {"repetition_penalty": 1.3},
    {"seed": 2**64 - 1, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "typical_p": 0.95},
]


@pytest.fixture
def one_graph(monkeypatch):
    """Only the largest shapes are captured, since the interpreter runs each one twice."""
    monkeypatch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())
    monkeypatch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda n: (n,))


def drafting_engine(zoo, family, target, speculate=4, cuda_graphs=(), **shape):
    draft = load_draft(zoo.trained_draft(family, **shape), target)
    return make_engine(target, create_drafter(draft, target), speculate, cuda_graphs=cuda_graphs)


def parts_for(family, seed):
    return chat_parts(seed % 2 if family in VISION_FAMILIES else 0, seed)


@pytest.mark.interpreted
@pytest.mark.parametrize("family", FAMILIES)
def test_a_changing_batch_gives_the_references_tokens(zoo, family, one_graph):
    target, reference = cuda_target(zoo, family, "cpu"), zoo.target(family, "reference")
    engine, running, expected = drafting_engine(zoo, family, target, 3, cuda_graphs=(3,)), [], []
    for cache in (engine.kv_cache.target, engine.head.drafter._cache):
        cache.entries.fill_(torch.nan)
    for seed in range(3):
        sampling = SAMPLINGS[(seed + FAMILIES.index(family)) % len(SAMPLINGS)]
        options = {
            "sampling": sampling,
            "top_n_tokens": seed,
            "speculate": 2 if seed == 1 else None,
        }
        request = make_request(target, parts_for(family, seed), 10, **options)
        running.append(add(engine, request))
        engine.step()
        again = make_request(reference, parts_for(family, seed), 10, **options | {"speculate": 0})
        expected.append(answer(make_engine(reference), again))
    finish(engine, *running)

    for ours, theirs in zip(running, expected, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        assert [[t.id for t in token.top] for token in ours.answer] == [
            [t.id for t in token.top] for token in theirs.answer
        ]
        assert [t.logprob for t in ours.answer] == pytest.approx(
            [t.logprob for t in theirs.answer], abs=1e-3
        )
    assert sum(sequence.stats.accepted for sequence in running) > 3
    assert (engine.head.failures, engine.kv_cache.pool.free_slots) == (
        0,
        engine.kv_cache.pool.capacity,
    )
    assert engine.statistics.decoding_steps > 2 and not engine.statistics.eager_steps


@pytest.mark.interpreted
def test_a_bias_and_min_tokens_hold_on_the_device(zoo):
    target = cuda_target(zoo, "llama", "cpu")
    options = {"ignore_eos": False, "min_tokens": 3, "sampling": {"logit_bias": {EOS_IDS[0]: 100}}}
    sequence = answer(make_engine(target), make_request(target, ["a"], 9, **options))
    theirs = {"min_new_tokens": 3, "sequence_bias": {(EOS_IDS[0],): 100.0}}
    assert token_ids(sequence) == zoo.oracle("llama").greedy(["a"], 9, **theirs)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tie"), [(torch.float16, 0.06), (torch.bfloat16, 0.5)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_says_what_transformers_says_but_for_ties(zoo, family, dtype, tie):
    if family.startswith("gemma3") and dtype == torch.float16:
        pytest.skip("Gemma3 overflows in float16, which is refused")
    target = cuda_target(zoo, family, "gpu", dtype)
    engine = drafting_engine(zoo, family, target, 7, cuda_graphs=(1, 2, 4, 8))
    running = [add(engine, make_request(target, parts_for(family, seed), 40)) for seed in range(6)]
    finish(engine, *running)
    for seed, sequence in enumerate(running):
        tokens = token_ids(sequence)
        logits = zoo.oracle(family).run(parts_for(family, seed), tokens[:-1]).logits[-len(tokens) :]
        assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() <= tie
    assert sum(sequence.stats.accepted for sequence in running) > 40
    assert not engine.statistics.eager_steps and not engine.head.failures


def record_draft_trees(engine):
    """By request and length, the probability of each path in the trees that the draft proposes."""
    found, check = {}, engine.head._checked_trees

    def keep(proposed):
        trees = check(proposed)
        for sequence, tree in trees.items():
            paths = [tuple(tree.tokens[node] for node in path) for path in tree.paths]
            probs = dict(zip(paths, map(math.exp, tree.logprobs), strict=True))
            found[sequence.id, len(sequence.tokens)] = probs
        return trees

    engine.head._checked_trees = keep
    return found


@pytest.mark.interpreted
def test_the_drafts_graph_finds_the_probabilities_that_the_host_does(zoo, monkeypatch, one_graph):
    """For a greedy request and a sampled one, beside padding. The later trees are drafted ahead."""
    monkeypatch.setattr("tgi_eagle.speculate.tuning.MIN_EXPANDED_PROB", 1e-9)
    found = []
    for target in (cuda_target(zoo, "qwen2_5_vl", "cpu"), zoo.target("qwen2_5_vl", "reference")):
        engine = drafting_engine(zoo, "qwen2_5_vl", target, 8, cuda_graphs=(3,))
        found.append(record_draft_trees(engine))
        running = [
            add(engine, make_request(target, chat_parts(1 - n), 40, sampling=SAMPLINGS[n]))
            for n in (0, 1)
        ]
        while min(sequence.stats.steps for sequence in running) < 3:
            engine.step()
        assert not engine.statistics.eager_steps and sum(s.stats.accepted for s in running) > 2
    ours, theirs = found
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 6
    for key in shared:
        assert ours[key] == pytest.approx(theirs[key], abs=1e-3)
    assert max(len(path) for tree in ours.values() for path in tree) > 1


@pytest.mark.interpreted
def test_the_draft_catches_up_after_a_path_too_long_for_its_graph(zoo, monkeypatch, one_graph):
    target, found = cuda_target(zoo, "llama", "cpu"), []
    for longest in (3, 1):
        engine = drafting_engine(zoo, "llama", target, 2, cuda_graphs=(1,) if longest > 1 else ())
        monkeypatch.setattr(engine.head.drafter, "_longest_path", lambda shape, n=longest: n)
        found.append(record_draft_trees(engine))
        sequence = answer(engine, make_request(target, chat_parts(0), 10))
        assert token_ids(sequence) == zoo.oracle("llama").greedy(chat_parts(0), 10)
        assert sequence.stats.accepted and not engine.head.failures
    whole, cut = found
    shared = whole.keys() & cut.keys()
    assert len(shared) > 2
    for key in shared:
        assert cut[key] == pytest.approx(whole[key], abs=1e-3)


@pytest.mark.interpreted
def test_a_grammar_and_a_watermark_beside_a_draft_give_the_references_tokens(zoo, one_graph):
    pytest.importorskip("llguidance")
    answers = []
    for target in (cuda_target(zoo, "llama", "cpu"), zoo.target("llama")):
        grammar = GrammarCompiler(target).compile("regex", "[^a-m]{40}")
        engine = drafting_engine(zoo, "llama", target, 2, cuda_graphs=(2,))
        running = [
            add(engine, make_request(target, chat_parts(0), 6, **options))
            for options in ({"grammar": grammar}, {"sampling": {"watermark": Watermark(0.5, 2)}})
        ]
        finish(engine, *running)
        assert sum(sequence.stats.accepted for sequence in running) and not engine.head.failures
        answers.append([token for sequence in running for token in sequence.answer])
    ours, theirs = answers
    assert [token.id for token in ours] == [token.id for token in theirs]
    assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-3)


@pytest.mark.interpreted
@pytest.mark.parametrize("kind", ["auto", "medusa", "NaN"])
def test_other_ways_of_drafting_change_no_token(zoo, kind, monkeypatch):
    target = cuda_target(zoo, "gemma3", "cpu")
    draft = load_draft(
        zoo.trained_draft("gemma3", **{"drafter": kind} if kind == "medusa" else {}), target
    )
    if kind == "NaN":
        draft.tensors["fc.weight"][0, 0] = torch.nan
    monkeypatch.setattr("tgi_eagle.engine.builder.AUTO_SPECULATE", 3)
    monkeypatch.setattr("tgi_eagle.backends.timing._TIMED_RUNS", 1)
    options = ModelOptions(speculate=None if kind == "auto" else 3, cuda_graphs=(1,))
    engine = build_engine(options, target, draft)
    sequence = answer(engine, make_request(target, chat_parts(0), 10))
    assert token_ids(sequence) == zoo.oracle("gemma3").greedy(chat_parts(0), 10)
    assert (engine.head.failures, sequence.stats.drafted > 0) == (
        (1, False) if kind == "NaN" else (0, True)
    )


@pytest.mark.interpreted
def test_capturing_again_keeps_the_moves_that_were_queued(zoo, one_graph):
    engine = make_engine(cuda_target(zoo, "llama", "cpu"))
    cache = engine.kv_cache.target
    cache.entries[:, :, :, 5], cache.entries[:, :, :, 9] = 1, 2
    cache.queue_moves([(9, 5)])
    engine.configure(replace(engine.limits, cuda_graphs=(1,)))
    assert engine.kv_cache.target is cache and (cache.entries[:, :, :, 5] == 2).all()


@pytest.mark.interpreted
def test_a_dropped_engine_frees_its_caches_at_once(zoo, one_graph):
    engine = drafting_engine(zoo, "llama", cuda_target(zoo, "llama", "cpu"), 1, cuda_graphs=(1,))
    caches = [weakref.ref(cache) for cache in (engine.kv_cache.target, engine.head.drafter._cache)]
    gc.disable()
    try:
        del engine
        assert [cache() for cache in caches] == [None, None]
    finally:
        gc.enable()


def test_an_eight_bit_cache_takes_the_checkpoints_scales(zoo, tmp_path):
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    exact = zoo.oracle("llama").run(chat_parts(0), []).logits[-1]

    def error(scales):
        tensors = {
            f"model.layers.{i}.self_attn.{name}": torch.tensor(s)
            for i in range(4)
            for name, s in scales.items()
        }
        save_file(
            load_file(zoo.folder("llama") / "model.safetensors") | tensors,
            model / "model.safetensors",
        )
        target = load_target(
            ModelOptions(str(model), kv_cache_dtype="fp8_e4m3fn"), ReferenceBackend()
        )
        assert target.decoder.slot_bytes * 4 == zoo.target("llama").decoder.slot_bytes
        return (
            answer(make_engine(target), make_request(target, chat_parts(0), 1)).logits[0] - exact
        ).norm() / exact.norm()

    assert 0 < error({}) < 0.1 and error({"k_scale": 0.02, "v_proj.v_scale": 0.03}) < 0.1
    assert error({"kv_scale": 1e-4}) > 0.3  # which clips every value
    with pytest.raises(SetupError, match="k_scale must be one number above 0"):
        error({"k_scale": 0.0})


@pytest.mark.interpreted
def test_the_cache_takes_what_memory_is_left(zoo, monkeypatch):
    monkeypatch.setattr("tgi_eagle.engine.builder.GPU_PREFILL_TOKENS", 24)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._GRAPH_BYTES", 1 << 20)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._SECOND_CHUNK", 0)
    target = cuda_target(zoo, "gemma3", "cpu", image_cache_mib=2)
    draft, options = (
        load_draft(zoo.trained_draft("gemma3"), target),
        ModelOptions(speculate=1, fills_memory=True, cuda_graphs=(1,)),
    )
    mib = 1 << 20

    def cache_bytes(free, scratch):
        """What the two networks' caches really take, on a device with so much to spare."""
        target.backend.free_memory = lambda: free
        target.backend.peak_scratch = lambda: scratch
        engine = build_engine(options, target, draft)
        pool = engine.kv_cache.pool
        assert (engine.statistics.prompt_tokens, pool.free_slots) == (0, pool.capacity)
        return engine.kv_cache.target.entries.nbytes + engine.head.drafter._cache.entries.nbytes

    # The caches, a step, the tower and the images' features fit together, and little is left idle.
    for free, scratch in ((40 * mib, 4 * mib), (80 * mib, 16 * mib)):
        assert 0.85 * free < cache_bytes(free, scratch) + 2 * scratch + 2 * mib < free
    given = replace(options, max_batch_total_tokens=99)
    assert build_engine(given, target, draft).limits.cache_tokens == 99
    with pytest.raises(SetupError, match="too little for a cache"):
        cache_bytes(free=8 * mib, scratch=4 * mib)


@pytest.mark.gpu
def test_the_memory_fraction_is_honoured(zoo):
    from tgi_eagle.backends.cuda import open_gpu

    options = ModelOptions(
        str(zoo.folder("gemma3")), speculate=2, fills_memory=True, cuda_memory_fraction=0.3
    )
    target = load_target(options, open_gpu(options))
    engine = build_engine(options, target, load_draft(zoo.trained_draft("gemma3"), target))
    assert answer(engine, make_request(target, chat_parts(1))).error is None
    free, total = torch.cuda.mem_get_info()
    assert 0.2 < 1 - free / total < 0.3


def test_running_out_of_memory_fails_only_the_request_that_is_too_much(zoo, monkeypatch):
    target, run = zoo.target("llama"), zoo.target("llama").decoder._stack.run
    requests = [make_request(target, ["x" * length]) for length in (20, 90, 25, 30)]
    expected = [token_ids(answer(make_engine(target), request)) for request in requests]

    def cramped(embeddings, *rest):
        if len(embeddings) > 60:
            raise torch.OutOfMemoryError
        return run(embeddings, *rest)

    engine = drafting_engine(zoo, "llama", target)
    monkeypatch.setattr(target.decoder._stack, "run", cramped)
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    assert "more GPU memory" in running[1].error
    assert [token_ids(sequence) for sequence in running] == [expected[0], [], *expected[2:]]
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity
