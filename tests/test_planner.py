"""`--speculate auto` in an engine. test_planner_decisions.py checks what it decides."""

from dataclasses import replace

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
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.planner import TreePlanner


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_changes_no_bit_in_a_changing_batch(zoo, family):
    target, running = zoo.target(family), []
    engine = make_engine(
        target,
        trained_drafter(zoo, family),
        speculate=31,
        cache_tokens=640,
        planner=TreePlanner(StepCosts({1: 1e-3, 64: 2e-3})),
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
