"""A draft can only cost speed, and a request that breaks it costs only its own."""

import math
from dataclasses import replace
from itertools import product, repeat

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    random_draft,
)
from tests.support.scripted import ScriptedDrafter
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.proposal import Proposal

FAULTS = ["extend raises", "propose raises", "too many nodes", "bad token", "bad parent", "NaN"]


class BrokenDrafter(Drafter):
    """Proposes one node, but fails for the prompts that it is told to."""

    aux_layer_ids = (1,)

    def __init__(self, fault, requests, is_async=False):
        self.prompts = [request.prompt.tokens for request in requests]
        self._fault, self._is_async = fault, is_async

    def extend(self, committed):
        if any(self._fault_for(item.sequence) == "extend raises" for item in committed):
            raise RuntimeError("broken")

    def propose(self, budgets):
        trees = [self._tree(self._fault_for(budget.sequence)) for budget in budgets]
        return replace(Proposal.from_trees(trees), is_async=self._is_async)

    def _fault_for(self, sequence):
        return self._fault if sequence.prompt.tokens in self.prompts else None

    def _tree(self, fault):
        if fault == "propose raises":
            raise RuntimeError("broken")
        tree = Tree(0)
        tree.add(ROOT, 10**6 if fault == "bad token" else 40, math.nan if fault == "NaN" else 0)
        if fault == "bad parent":
            tree.parents[1] = 10**6
        for depth in range(1, 30 if fault == "too many nodes" else 0):
            tree.add(depth, 40)
        return tree


@pytest.mark.parametrize(("fault", "is_async"), list(product(FAULTS, [False, True])))
def test_a_fault_marks_its_own_request_alone(zoo, fault, is_async):
    target = zoo.target("llama")
    requests = [make_request(target, [letter], 8) for letter in "abc"]
    engine = make_engine(target, BrokenDrafter(fault, requests[1:2], is_async))
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    for sequence, request in zip(running, requests, strict=True):
        assert_same_answer(sequence, answer(make_engine(target), request))
    assert [sequence.stats.drafted >= 3 for sequence in running] == [True, False, True]
    assert engine.head.failures == 1 and engine.head.is_drafting


@pytest.mark.parametrize("fault", ["extend raises", "NaN"])
def test_only_several_prompts_failures_pause_the_draft_and_it_comes_back(zoo, monkeypatch, fault):
    monkeypatch.setattr(tuning, "PAUSE_STEPS", 12)
    target = zoo.target("llama")
    *bad, good = (make_request(target, [letter], 4) for letter in "abcd")
    engine = make_engine(target, BrokenDrafter(fault, bad))
    for request in (bad[0], bad[0], bad[0], bad[1], good, bad[2], bad[0]):
        answer(engine, request)
        assert engine.head.is_drafting
    answer(engine, bad[1])
    assert not engine.head.is_drafting
    assert not answer(engine, good).stats.drafted
    assert answer(engine, replace(good, max_new_tokens=16)).stats.drafted
    assert engine.head.is_drafting and engine.head.failures == 7


def test_one_requests_nan_leaves_the_others_their_trees(zoo):
    target = zoo.target("llama")
    engine = make_engine(target, create_drafter(random_draft(target), target), speculate=3)
    requests = [make_request(target, [letter * 9], 12) for letter in "abc"]
    running = [add(engine, request) for request in requests]
    engine.step()
    engine.step()
    cache, victim = engine.head.drafter._cache, running[1]
    cache.entries[:, :, :, victim.table.slot(len(victim.prompt.tokens))] = math.nan
    finish(engine, *running)

    assert_same_answer(victim, answer(make_engine(target), requests[1]))
    assert victim.stats.drafted == 3
    for other in (running[0], running[2]):
        assert other.stats.drafted >= 3 * (other.stats.steps - 1)
    assert engine.head.failures == 1
    assert answer(engine, make_request(target, ["d"], 4)).stats.drafted


def test_an_idle_draft_keeps_only_its_own_rows_of_a_steps_aux_states(zoo, monkeypatch):
    target, stores = zoo.target("llama"), []
    engine = make_engine(target, create_drafter(random_draft(target), target))
    idle = add(engine, make_request(target, ["a"], 9, speculate=0))
    engine.step()
    verify = engine.runner.verify

    def watched(*arguments):
        verified = verify(*arguments)
        stores.append(StorageWeakRef(verified.aux.untyped_storage()))
        return verified

    monkeypatch.setattr(engine.runner, "verify", watched)
    answer(engine, make_request(target, ["b" * 100], 2))
    assert engine.head.uncached(idle) > 0
    assert stores and all(store.expired() for store in stores)


def test_running_out_of_memory_at_the_commit_costs_only_the_draft(zoo, monkeypatch):
    target = zoo.target("llama")
    request = make_request(target, ["a"], 20)
    plain = answer(make_engine(target), request)
    engine = make_engine(target, ScriptedDrafter([plain], repeat(2)))
    sequence = add(engine, request)
    engine.step()
    engine.step()  # its accepted nodes have yet to move

    def fail(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        other = add(engine, replace(request, speculate=0))  # so that the step is tried again
        patch.setattr(engine.kv_cache.target, "apply_edits", fail)
        engine.step()
    with monkeypatch.context() as patch:
        patch.setattr("tgi_eagle.engine.aux_states._kept_states", fail)
        engine.step()
    finish(engine, sequence, other)
    assert_same_answer(sequence, plain)
    assert (engine.head.failures, sequence.stats.accepted) == (1, 4)
