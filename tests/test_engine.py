"""Cache accounting, and faults that must stay with one request."""

import math
from dataclasses import replace
from itertools import repeat

import pytest
import torch

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    served_engine,
)
from tests.support.scripted import ScriptedDrafter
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
        add(engine, counting(length, 33 - length))


def test_when_the_pool_runs_dry_the_youngest_is_recomputed(zoo):
    target = zoo.target("llama")
    engine = make_engine(target, cache_tokens=64, prefix_caching=False)
    old, young = add(engine, counting(20, 40)), add(engine, counting(21, 40))
    while len(old.answer) < 20:
        engine.step()
    assert young.answer
    assert (young.num_computed_tokens, young.table.pages) == (0, [])
    finish(engine, young, old)
    assert_same_answer(young, answer(make_engine(target), young.request))
    assert engine.kv_cache.pool.free_slots == 64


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
        first, *rest = answer(engine, request).scored_prompt
        assert (first.id, math.isnan(first.logprob)) == (tokens[0], True)
        assert [token.logprob for token in rest] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
        top_ids = torch.tensor([[each.id for each in token.top] for token in rest])
        top = torch.tensor([[each.logprob for each in token.top] for token in rest])
        for theirs in (logprobs.topk(3).values, logprobs.gather(1, top_ids)):
            torch.testing.assert_close(top, theirs, atol=1e-3, rtol=0)


def test_max_batch_size_holds_the_others_back(zoo):
    engine = make_engine(zoo.target("llama"), max_batch_size=2)
    sequences = [add(engine, counting(3, 5)) for _ in range(3)]
    engine.step()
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
def test_a_bad_image_fails_its_own_request_alone(zoo, monkeypatch, encode, error, backend):
    target = zoo.target("gemma3", backend)
    good = make_request(target, chat_parts(1))
    bad_tile, sound = torch.zeros(1), target.vision.encode

    def sliced(tile, grid):
        yield
        return encode(tile) if tile is bad_tile else (yield from sound(tile, grid))

    monkeypatch.setattr(target.vision, "encode", sliced)
    images = [PlacedImage(ImageItem("", [bad_tile]), good.prompt.images[0].positions)]
    engine = make_engine(target)
    survivor = add(engine, good)
    while not survivor.answer:  # so that the two share the page before the image
        engine.step()
    failed = add(engine, replace(good, prompt=replace(good.prompt, images=images)))
    finish(engine, failed, survivor)
    assert failed.finish_reason == FinishReason.ERROR
    assert error in failed.error
    assert (survivor.error, failed.reused_prompt_tokens) == (None, 15)
    assert survivor.text == answer(make_engine(target), good).text
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity


def test_outputs_add_up_to_the_answer_and_an_aborted_request_has_no_more(zoo):
    engine = served_engine(zoo, "llama")
    kept, dropped = (engine.add(counting(length, 40)) for length in (5, 6))
    assert [output.request_id for output in engine.step()] == [kept, dropped]
    engine.abort(dropped)
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    (alone,) = make_engine(engine.target).generate([counting(5, 40)])
    assert {output.request_id for output in outputs} == {kept}
    assert [token for output in outputs for token in output.tokens] == alone.tokens[1:]
    assert [bool(output.completion) for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (outputs[-1].completion.tokens, outputs[-1].completion.text) == (
        alone.tokens,
        alone.text,
    )
    engine.kv_cache.check_integrity([])
