"""`--speculate auto` in an engine. test_planner_decisions.py checks what it decides."""

from dataclasses import replace
from itertools import repeat

import pytest

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    trained_drafter,
)
from tests.support.scripted import ScriptedDrafter
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.planner import TreePlanner


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_changes_no_bit_in_a_changing_batch(zoo, family):
    target, running = zoo.target(family), []
    planner = TreePlanner(StepCosts({1: 1e-3, 64: 2e-3}), clock=lambda: 0.0)
    learn = planner.learn
    planner.learn = lambda seconds, *rest: learn(seconds and 1.5e-3, *rest)  # not the real time
    engine = make_engine(
        target,
        trained_drafter(zoo, family),
        speculate=31,
        cache_tokens=640,
        planner=planner,
    )
    for seed in range(6):
        parts = chat_parts(seed % 2 if family in VISION_FAMILIES else 0, seed)
        sampling = {"seed": seed, "temperature": 0.7} if seed % 3 == 0 else {}
        running.append(
            add(
                engine,
                make_request(target, parts, 90, sampling=sampling, speculate=[None, 2][seed == 4]),
            )
        )
        engine.step()
    finish(engine, *running)
    for sequence in running:
        assert_same_answer(
            sequence, answer(make_engine(target), replace(sequence.request, speculate=None))
        )
    assert running[4].stats.drafted <= 2 * running[4].stats.steps
    assert sum(sequence.stats.accepted for sequence in running) > 50
    assert (engine.head.failures, engine.kv_cache.pool.free_slots) == (
        0,
        engine.kv_cache.pool.capacity,
    )


@pytest.mark.parametrize(("others", "speculates"), [(0, True), (7, False)])
def test_a_node_must_repay_the_wait_of_requests_that_do_not_speculate(zoo, others, speculates):
    target = zoo.target("llama")
    request = make_request(target, chat_parts(0), 40)
    costs = StepCosts({rows: max(4.0, rows) for rows in (1, 2, 4, 8, 64)})
    planner = TreePlanner(costs, clock=lambda: 0.0)
    learn = planner.learn
    planner.learn = lambda seconds, *rest: learn(None, *rest)  # real times are left out
    drafter = ScriptedDrafter([answer(make_engine(target), request)], repeat(1))
    engine = make_engine(target, drafter, speculate=2, planner=planner)
    running = [add(engine, request)]
    running += [add(engine, replace(request, speculate=0)) for _ in range(others)]
    finish(engine, *running)
    assert (running[0].stats.accepted > 10) == speculates
