"""Cache accounting, and faults that must stay with one request."""

import math
from dataclasses import replace
from itertools import repeat

import pytest
import torch

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts, picture
from tests.support.driving import (
    ScriptedDrafter,
    admit,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
)
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.request import FinishReason, Request
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt


def counting(length, max_new_tokens):
    return Request(Prompt(list(range(30, 30 + length))), max_new_tokens, ignore_eos=True)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 31])
def test_a_request_may_fill_the_cache_to_its_last_slot(zoo, length):
    target, request = zoo.target("llama"), counting(length, 32 - length)
    plain = answer(make_engine(target), request)
    engine = make_engine(target, ScriptedDrafter([plain], repeat(6)), cache_tokens=32)
    assert_same_answer(answer(engine, request), plain)
    with pytest.raises(RequestError, match="limit of 32 total tokens"):
        engine.admit(counting(length, 33 - length))


def test_when_the_pool_runs_dry_the_youngest_is_recomputed(zoo):
    target = zoo.target("llama")
    engine = make_engine(target, cache_tokens=64, prefix_caching=False)
    old, young = admit(engine, counting(20, 40)), admit(engine, counting(21, 40))
    while len(old.answer) < 20:
        engine.step([young, old])
    assert young.answer
    assert (young.cached, young.context.table.pages) == (0, [])
    finish(engine, young, old)
    assert_same_answer(young, answer(make_engine(target), young.request))
    assert engine.pool.free_slots == 64


def test_a_long_prompt_does_not_stall_a_running_answer(zoo):
    engine = make_engine(zoo.target("llama"), max_prefill_tokens=10)
    running, long = admit(engine, counting(3, 50)), admit(engine, counting(100, 5))
    for _ in range(5):
        engine.step([running, long])
    assert (len(running.answer), long.cached, long.answer) == (5, 47, [])


def test_a_running_answer_goes_on_between_the_tiles_of_a_picture(zoo):
    target = zoo.target("idefics3")
    engine = make_engine(target)
    engine.forget_prompts()
    running = admit(engine, counting(3, 50))
    tiled = admit(engine, make_request(target, [picture(0, (64, 64)), "?"]))
    while not tiled.answer:
        engine.step([running, tiled])
    assert len(running.answer) == engine.statistics.tower_calls == 5


@pytest.mark.parametrize("budget", [7, 256])
@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_logprobs_are_the_targets_even_if_the_prompt_is_cached(zoo, family, budget):
    parts = [*chat_parts(2 if family in VISION_FAMILIES else 0), " and on" * 12]
    request = make_request(
        zoo.target(family), parts, 2, prompt_logprobs=True, prompt_top_n_tokens=3
    )
    engine = make_engine(zoo.target(family), max_prefill_tokens=budget)
    tokens = torch.tensor(request.prompt.tokens)
    logprobs = zoo.oracle(family).run(parts, []).logits.log_softmax(1)[:-1]
    expected = logprobs.gather(1, tokens[1:, None])
    for _ in range(2):
        first, *rest = answer(engine, request).scored_prompt()
        assert (first.id, math.isnan(first.logprob)) == (tokens[0], True)
        assert [token.logprob for token in rest] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
        top_ids = torch.tensor([[each.id for each in token.top] for token in rest])
        top = torch.tensor([[each.logprob for each in token.top] for token in rest])
        for theirs in (logprobs.topk(3).values, logprobs.gather(1, top_ids)):
            torch.testing.assert_close(top, theirs, atol=1e-3, rtol=0)


def test_max_batch_size_holds_the_others_back(zoo):
    engine = make_engine(zoo.target("llama"), max_batch_size=2)
    sequences = [admit(engine, counting(3, 5)) for _ in range(3)]
    engine.step(sequences)
    assert [len(sequence.answer) for sequence in sequences] == [1, 1, 0]


def failing_tower(pixels):
    raise MemoryError("no room")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("encode", "error"),
    [
        (failing_tower, "could not be encoded: no room"),
        (lambda _: torch.zeros(3, 48), "differ in number"),
        (lambda _: torch.full((16, 48), torch.nan), "not finite"),
    ],
)
def test_a_bad_image_fails_its_own_request_alone(zoo, encode, error, backend):
    target = zoo.target("gemma3", backend)
    good = make_request(target, chat_parts(1))
    images = [PlacedImage(ImageItem("", [torch.zeros(1)], encode), good.prompt.images[0].positions)]
    engine = make_engine(target)
    failed = admit(engine, replace(good, prompt=replace(good.prompt, images=images)))
    survivor = admit(engine, good)
    finish(engine, failed, survivor)
    assert failed.finish_reason == FinishReason.ERROR
    assert error in failed.error
    assert survivor.text == answer(make_engine(target), good).text
    assert engine.pool.free_slots == engine.pool.capacity
