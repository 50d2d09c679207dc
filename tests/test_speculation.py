"""Speculation changes nothing: not a token, and on the cpu backend not a bit of a logit."""

from dataclasses import replace
from itertools import cycle, repeat

import pytest
import torch

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, WINDOW, chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    token_ids,
    trained_drafter,
)
from tests.support.scripted import ScriptedDrafter
from tests.support.zoo import PRECISIONS
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt

SAMPLINGS = {
    "greedy": {},
    "seeded": {"seed": 7, "temperature": 0.7},
    "shaped": {"seed": 2**64 - 1, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "typical_p": 0.95},
    "penalised": {
        "repetition_penalty": 1.5,
        "tgi_frequency_penalty": 2.0,
        "frequency_penalty": 0.3,
    },
}


def parts_for(family, images, seed=0):
    return chat_parts(images if family in VISION_FAMILIES else 0, seed)


def mixed_requests(target, family):
    samplings = cycle(SAMPLINGS.values())
    return [
        make_request(
            target, parts_for(family, images, seed), 20 + 3 * seed, sampling=next(samplings)
        )
        for seed, images in enumerate([0, 1, 3, 1, 0, 2, 1, 0])
    ]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_acceptance_at_every_depth_and_off_the_first_branch(zoo, family, sampling):
    target = zoo.target(family)
    request = make_request(
        target, parts_for(family, 2), 57, sampling=SAMPLINGS[sampling], top_n_tokens=3
    )
    plain = answer(make_engine(target), request)
    drafted = answer(make_engine(target, ScriptedDrafter([plain], cycle(range(7)))), request)
    assert_same_answer(drafted, plain)
    assert (drafted.stats.steps, drafted.stats.accepted) == (14, 42)  # depths 0 to 6, twice


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_backend_verifies_trees_alike(zoo, family):
    target = zoo.target(family, "reference")
    request = make_request(target, parts_for(family, 2), 29, sampling=SAMPLINGS["seeded"])
    plain = answer(make_engine(target), request)
    drafted = answer(make_engine(target, ScriptedDrafter([plain], cycle(range(7)))), request)
    assert token_ids(drafted) == token_ids(plain)
    assert drafted.stats.accepted == 21
    torch.testing.assert_close(drafted.logits, plain.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", range(WINDOW - 3, WINDOW + 5))
def test_rollback_at_the_edge_of_the_sliding_window(zoo, length):
    target = zoo.target("gemma3")
    request = Request(Prompt(list(range(40, 40 + length))), 14, ignore_eos=True)
    plain = answer(make_engine(target), request)
    for depth in range(6):
        engine = make_engine(target, ScriptedDrafter([plain], repeat(depth)))
        assert_same_answer(answer(engine, request), plain)


@pytest.mark.parametrize("drafter", ["scripted", "trained"])
@pytest.mark.parametrize(
    "limits",
    [{}, {"cache_tokens": 208}, {"max_prefill_tokens": 13, "max_batch_size": 3}],
    ids=["roomy", "cache-runs-dry", "chunked"],
)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_changing_batch_equals_plain_runs_alone(zoo, family, precision, limits, drafter):
    target = zoo.target(family, precision=precision)
    requests = mixed_requests(target, family)
    plain = [answer(make_engine(target), request) for request in requests]
    scripted = ScriptedDrafter(plain, cycle(range(5)))
    engine = make_engine(
        target, scripted if drafter == "scripted" else trained_drafter(zoo, family), 8, **limits
    )
    engine.kv_cache.target.entries.fill_(torch.nan)  # so that reading an unwritten slot shows

    running = []
    for request in requests:
        running.append(add(engine, request))
        engine.step()
    engine.abort(running.pop(3).id)
    del plain[3]
    finish(engine, *running)

    for actual, expected in zip(running, plain, strict=True):
        assert_same_answer(actual, expected)
    assert sum(sequence.stats.accepted for sequence in running) > 10
    assert engine.head.failures == 0
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity


@pytest.mark.parametrize("sampling", ["greedy", "seeded"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_draft_is_accepted_on_unseen_prompts(zoo, family, precision, sampling):
    target = zoo.target(family, precision=precision)
    engine = make_engine(target, trained_drafter(zoo, family), speculate=7)
    steps = accepted = 0
    for seed in range(6):
        request = make_request(target, parts_for(family, 1, seed), 32, sampling=SAMPLINGS[sampling])
        drafted = answer(engine, request)
        assert_same_answer(drafted, answer(make_engine(target), request))
        steps, accepted = steps + drafted.stats.steps, accepted + drafted.stats.accepted
    assert 1 + accepted / steps > 1.5


@pytest.mark.parametrize("nodes", [0, 1, 3, 12])
def test_a_request_sets_its_own_tree_size(zoo, nodes):
    target = zoo.target("llama")
    request = make_request(target, chat_parts(0), speculate=nodes, sampling=SAMPLINGS["seeded"])
    drafted = answer(make_engine(target, trained_drafter(zoo, "llama")), request)
    assert_same_answer(drafted, answer(make_engine(target), replace(request, speculate=None)))
    assert nodes * (drafted.stats.steps - 2) <= drafted.stats.drafted <= nodes * drafted.stats.steps
