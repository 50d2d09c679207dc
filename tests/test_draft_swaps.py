"""An engine's drafter is swapped with requests running, and no answer changes."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    poison_blank_pages,
    random_draft,
    random_tensors,
    token_ids,
    trained_drafter,
)
from tests.support.gpu import PLACES, HostReads, cuda_target
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.language_model.self_drafter import SelfDrafter
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.engine import warm_up
from tgi_eagle.engine.builder import build_engine
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.engine.limits import Limits, SetAside
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.planner import TreePlanner
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.start import draft_config

FAMILY = "gemma3"
SAMPLED = {"seed": 7, "temperature": 0.8}
TWO_LAYERS = {"windows": (None, None)}  # and so a KV cache of another shape


def random_drafter(target, kind="eagle3", **changes):
    return create_drafter(random_draft(target, kind, **changes), target)


def random_medusa(target):
    config = draft_config(target, DraftShape("medusa", 64), (), 3)
    tensors = random_tensors(config.tensor_shapes())
    return create_drafter(Draft(config, tensors, torch.arange(64)), target)


@pytest.fixture
def poisoned_caches(monkeypatch):
    """Every new KV cache holds NaN, so that a draft fails if it reads what nobody wrote."""
    create = KVCache.__init__

    def poisoned(cache, *args, **kwargs):
        create(cache, *args, **kwargs)
        cache.entries.fill_(torch.nan)

    monkeypatch.setattr(KVCache, "__init__", poisoned)


class Observer:
    """Keeps each request's states by position."""

    def __init__(self, *aux_layer_ids):
        self.aux_layer_ids = aux_layer_ids
        self.states, self.ended = {}, []

    def on_commit(self, sequence, start, aux):
        self.states.setdefault(sequence.id, {}).update(enumerate(aux, start))

    def on_end(self, sequence):
        self.ended.append(sequence.id)

    def assert_saw(self, sequence, expected, tolerance):
        """`expected` is the oracle's run of all its tokens but the last."""
        states = self.states[sequence.id]
        assert sorted(states) == list(range(len(sequence.tokens) - 1))
        theirs = torch.cat([expected.residuals[layer] for layer in self.aux_layer_ids], dim=1)
        ours = torch.stack([states[index] for index in sorted(states)]).float().cpu()
        assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("planned", [False, True])
def test_swaps_between_any_drafters_at_any_moment_change_no_bit(zoo, poisoned_caches, planned):
    target = zoo.target(FAMILY)
    requests = [
        make_request(target, chat_parts(n % 3, n % 4), 20, sampling=SAMPLED if n % 2 else None)
        for n in range(14)
    ]
    expected = [answer(make_engine(target), request) for request in requests]
    own_copy = SelfDrafter(target, ModelOptions())
    small_model = SmallModelDrafter(zoo.folder("llama"), target, ModelOptions())
    drafters = [
        lambda: trained_drafter(zoo, FAMILY),
        lambda: random_drafter(target, aux_boundaries=(1, 3)),
        lambda: random_drafter(target, **TWO_LAYERS),
        lambda: random_medusa(target),
        lambda: trained_drafter(zoo, FAMILY),
        lambda: None,
        lambda: random_drafter(target, "eagle1"),
        lambda: own_copy,
        lambda: trained_drafter(zoo, FAMILY),
        lambda: small_model,
    ]
    planner = TreePlanner(StepCosts({1: 1.0, 64: 1.1})) if planned else None
    engine = Engine(target, None, Limits(256, 256, 4, max_prefill_tokens=24), planner)
    running, moments = [add(engine, request) for request in requests], set()
    while engine.has_work:
        for _ in range(3):
            engine.step()
        for sequence in engine.sequences.values():
            moments.add((bool(sequence.answer), sequence.is_decoding, bool(sequence.table.pages)))
        swaps = engine.statistics.draft_swaps
        engine.swap_drafter(drafters[swaps % len(drafters)](), f"draft {swaps}")
        engine.kv_cache.check_integrity(engine.sequences.values())
        assert (engine.draft_name, engine.statistics.draft_swaps) == (f"draft {swaps}", swaps + 1)
        assert (engine.head.planner not in (None, planner)) == planned

    for ours, theirs in zip(running, expected, strict=True):
        assert_same_answer(ours, theirs)
    # In the middle of a prompt, decoding, and preempted.
    assert moments >= {(False, False, True), (True, True, True), (True, False, False)}
    assert engine.statistics.draft_swaps > 2 * len(drafters) and not engine.head.failures
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity


@pytest.mark.parametrize("old", ["same shape", "other shape", "lookup", "self"])
def test_a_running_answer_gains_from_the_new_draft(zoo, poisoned_caches, old):
    target = zoo.target(FAMILY)
    engine = make_engine(target, random_drafter(target, **TWO_LAYERS if "other" in old else {}))
    if old == "lookup":
        engine.swap_drafter(None, "lookup")
    elif old == "self":
        engine.swap_drafter(SelfDrafter(target, ModelOptions()), "self")
    running = [add(engine, make_request(target, chat_parts(0, seed), 40)) for seed in range(4)]
    while min(len(sequence.answer) for sequence in running) < 3:
        engine.step()
    before = sum(sequence.stats.accepted for sequence in running)
    replaced = weakref.ref(engine.head.drafter)
    engine.swap_drafter(trained_drafter(zoo, FAMILY), "trained")
    gc.collect()
    assert replaced() is None
    finish(engine, *running)
    assert sum(sequence.stats.accepted for sequence in running) > before + 30
    assert not engine.head.failures


def test_tokens_that_the_old_draft_had_yet_to_see_leave_no_gap(zoo):
    target = zoo.target(FAMILY)
    request = make_request(target, chat_parts(0), 40)
    counts = []
    for is_swapped in (False, True):
        engine = make_engine(target, trained_drafter(zoo, FAMILY))
        poison_blank_pages(engine, engine.head.drafter._cache)
        sequence = add(engine, replace(request, speculate=0))
        while len(sequence.answer) < 6 + (not is_swapped):  # the step after a swap is plain
            engine.step()
        assert len(sequence.draft.pending) > 3
        if is_swapped:
            engine.swap_drafter(trained_drafter(zoo, FAMILY), "the same")
        sequence.draft_nodes = 8
        finish(engine, sequence)
        counts.append(sequence.stats)
    assert counts[0] == counts[1] and counts[0].accepted and not engine.head.failures


def test_a_request_that_waits_for_its_grammar_is_swapped_too(zoo, monkeypatch):
    pytest.importorskip("llguidance")
    target = zoo.target(FAMILY)
    compiler, requests = GrammarCompiler(target), []
    for _ in range(2):
        grammar = compiler.compile("regex", "[^a-m]{40}")
        requests.append(make_request(target, chat_parts(0), 12, grammar=grammar))
    engine = make_engine(target, random_drafter(target))
    sequence = add(engine, requests[0])
    while not sequence.answer:
        engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(type(sequence.sampler.grammar), "wait_briefly", lambda self: False)
        engine.step()
        assert sequence.awaits_grammar
        engine.swap_drafter(trained_drafter(zoo, FAMILY), "trained")
        engine.step()  # which commits nothing
    finish(engine, sequence)
    assert token_ids(sequence) == token_ids(answer(make_engine(target), requests[1]))
    assert not engine.head.failures


def test_no_later_request_gets_a_page_with_the_old_drafts_entries(zoo):
    target = zoo.target(FAMILY)
    request = make_request(target, ["the same long start " * 4], 30)
    fresh = answer(make_engine(target, trained_drafter(zoo, FAMILY)), request)
    engine = make_engine(target, random_drafter(target))
    answer(engine, request)
    sharers = [add(engine, request) for _ in range(2)]
    engine.step()
    assert all(sequence.reused_prompt_tokens for sequence in sharers)

    engine.swap_drafter(trained_drafter(zoo, FAMILY), "trained")
    engine.kv_cache.check_integrity(sharers)
    finish(engine, *sharers)
    first, second = answer(engine, request), answer(engine, request)
    assert (first.reused_prompt_tokens, second.reused_prompt_tokens > 64) == (0, True)
    assert first.stats == second.stats == fresh.stats


def test_a_swap_ends_a_pause_and_keeps_the_count_of_failures(zoo):
    target = zoo.target(FAMILY)
    broken = random_draft(target, **TWO_LAYERS)
    broken.tensors["fc.weight"].fill_(torch.nan)
    engine = make_engine(target, create_drafter(broken, target))
    for seed in range(10):
        answer(engine, make_request(target, chat_parts(0, seed), 3))
    failures = engine.head.failures
    assert failures and not engine.head.is_drafting
    engine.swap_drafter(trained_drafter(zoo, FAMILY), "trained")
    assert answer(engine, make_request(target, chat_parts(0))).stats.accepted
    assert engine.head.failures == failures


def test_a_draft_that_does_not_fit_is_refused_and_the_old_one_stays(zoo, monkeypatch):
    target, old = zoo.target(FAMILY), trained_drafter(zoo, FAMILY)
    request = make_request(target, chat_parts(0), 40)
    engine, large = make_engine(target, old), random_drafter(target, **TWO_LAYERS)
    sequence = add(engine, request)
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(target.backend, "free_memory", lambda: 1000)
        with pytest.raises(SetupError, match="its KV cache needs"):
            engine.swap_drafter(large, "large")

    def allocate(slots):
        if slots:
            raise torch.OutOfMemoryError

    large.allocate = allocate
    with pytest.raises(SetupError, match="does not fit in memory"):
        engine.swap_drafter(large, "large")
    finish(engine, sequence)
    assert_same_answer(sequence, answer(make_engine(target), request))
    assert (engine.head.drafter, engine.statistics.draft_swaps) == (old, 0)
    assert sequence.stats.accepted and not engine.head.failures
    with pytest.raises(SetupError, match="does not speculate"):
        make_engine(target).swap_drafter(old, "any")


def test_a_cache_that_fills_the_memory_leaves_what_is_set_aside(zoo, monkeypatch):
    target, free = zoo.target("llama"), 8 << 20
    monkeypatch.setattr(warm_up, "_GRAPH_BYTES", 0)
    monkeypatch.setattr(target.backend, "free_memory", lambda: free)
    drafter, observer = random_drafter(target), Observer(1)

    def filled(set_aside):
        limits = Limits(64, 64, 2, 16, fills_memory=True, set_aside=set_aside)
        engine = Engine(target, None, limits, observer=observer)
        warm_up.fill_memory(engine, limits)
        return engine

    full, roomy = filled(SetAside()), filled(SetAside(drafter.slot_bytes, device_bytes=2 << 20))
    assert not observer.states  # of warm-up's requests
    with pytest.raises(SetupError, match="restart the server with it"):
        full.swap_drafter(drafter, "learnt")
    for each in (drafter, random_drafter(target), None, drafter):
        roomy.swap_drafter(each, "learnt")
    with pytest.raises(SetupError, match="restart the server with it"):
        roomy.swap_drafter(random_drafter(target, **TWO_LAYERS), "larger")
    sizes = [e.kv_cache.slot_bytes * e.kv_cache.pool.capacity for e in (full, roomy)]
    assert sizes[0] - sizes[1] == pytest.approx(2 << 20, abs=32 * roomy.kv_cache.slot_bytes)


@pytest.mark.parametrize("shares_layers", [False, True])
def test_the_observer_sees_every_token_and_changes_no_tree(zoo, shares_layers):
    target, drafter = zoo.target(FAMILY), trained_drafter(zoo, FAMILY)
    observer = Observer(*drafter.aux_layer_ids, 3) if shares_layers else Observer(3, 1)
    engine = Engine(
        target, drafter, Limits(2048, 512, 12, 24, prefix_caching=False), None, observer
    )
    request = make_request(target, chat_parts(1))
    kept, private = answer(engine, request), answer(engine, replace(request, store=False))
    aborted = engine.add(request)
    engine.abort(aborted)

    expected = zoo.oracle(FAMILY).run(chat_parts(1), token_ids(kept)[:-1])
    observer.assert_saw(kept, expected, tolerance=1e-3)
    assert (list(observer.states), observer.ended) == ([kept.id], [kept.id, aborted])
    unobserved = answer(make_engine(target, trained_drafter(zoo, FAMILY)), request)
    assert kept.stats == private.stats == unobserved.stats and kept.stats.accepted


def test_an_observer_that_fails_costs_no_request(zoo, caplog):
    target, observer = zoo.target(FAMILY), Observer(1)
    observer.on_commit = observer.on_end = lambda *arguments: 1 / 0
    engine = Engine(target, trained_drafter(zoo, FAMILY), Limits(2048, 512, 4), None, observer)
    request = make_request(target, chat_parts(0), 8)
    expected = answer(make_engine(target), request)
    for _ in range(8):
        assert_same_answer(answer(engine, request), expected)
    assert len(caplog.records) == 5 and not engine.head.failures  # of 16 failures


@pytest.mark.parametrize("place", PLACES)
def test_a_gpu_captures_its_graphs_again_and_observes_without_a_wait(zoo, place, monkeypatch):
    monkeypatch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())
    monkeypatch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda n: (n,))
    is_real = place == "gpu"
    target, observer = cuda_target(zoo, "llama", place), Observer(3, 1)
    trained = load_draft(zoo.trained_draft("llama"), target)
    other = random_draft(target, aux_boundaries=(1, 2), **TWO_LAYERS)
    options = ModelOptions(speculate=2, cuda_graphs=(1,), max_batch_total_tokens=256)
    drafts = [other, trained]
    if is_real:  # it starts with a 4-bit copy, whose graphs are its own
        options, drafts = replace(options, draft="self"), [trained, other, None, trained] * 2
    engine = build_engine(options, target, None, observer)
    sequence = add(engine, make_request(target, ["abc"], 120 if is_real else 10))
    engine.step()
    accepted = [0]
    for draft in drafts:
        engine.swap_drafter(draft and create_drafter(draft, target), "next")
        engine.step()
        with HostReads() as reads:
            engine.step()  # which runs the draft ahead
        if draft is not None:
            assert len([call for call in reads.calls if not call.startswith("pack:")]) == 1
            assert engine.head._ahead is not None
        accepted.append(sequence.stats.accepted)
    finish(engine, sequence)

    tokens = token_ids(sequence)
    expected = zoo.oracle("llama").run(["abc"], tokens[:-1])
    logits = expected.logits[-len(tokens) :]
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() <= 0.06 * is_real
    observer.assert_saw(sequence, expected, tolerance=0.05 if is_real else 1e-3)
    assert sequence.stats.accepted > accepted[-2]
    assert not engine.statistics.eager_steps and not engine.head.failures
