"""The prefix cache and the image cache must save work, and change nothing."""

from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, picture
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    random_draft,
)
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.inputs.image_cache import ImageCache
from tgi_eagle.inputs.prompt import ImageItem


class WatchedDrafter(EagleDrafter):
    def __init__(self, target):
        super().__init__(random_draft(target, image_rows="vision"), target)
        self.logits = []

    def _children(self, growth, node):
        self.logits.append(growth.guesses[node].logits)
        return super()._children(growth, node)


def poisoned_engine(target, **limits):
    engine = make_engine(target, WatchedDrafter(target), speculate=4, **limits)
    engine.kv_cache.target.entries.fill_(torch.nan)
    engine.head.drafter._cache.entries.fill_(torch.nan)
    return engine


def assert_as_if_cold(engine, request):
    """Both the target's logits and the draft's, to the last bit."""
    cold = poisoned_engine(engine.target, prefix_caching=False)
    engine.head.drafter.logits.clear()
    assert_same_answer(answer(engine, request), answer(cold, request))
    ours, theirs = (torch.stack(each.head.drafter.logits) for each in (engine, cold))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hit_changes_no_logit_wherever_it_ends(zoo, family):
    target = zoo.target(family)
    images = [picture(1, (170, 60))] if family in VISION_FAMILIES else ["a long beginning"]
    for padding in range(0, 16, 3):  # moves the pages' edges through the image
        engine, shared = poisoned_engine(target), ["x" * padding, *images, "?" * 5]
        answer(engine, make_request(target, [*shared, "first question"], 1))
        assert_as_if_cold(engine, make_request(target, [*shared, "second question"], 8))
        assert engine.statistics.reused_prompt_tokens >= 15
        assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_another_picture_of_the_same_size_is_no_hit(zoo, family):
    target = zoo.target(family)
    engine = poisoned_engine(target)
    first, second = (make_request(target, [picture(seed), "What is it?" * 3]) for seed in (1, 2))
    assert first.prompt.tokens == second.prompt.tokens
    answer(engine, first)
    assert_as_if_cold(engine, second)
    assert engine.statistics.reused_prompt_tokens == 0


def test_the_next_turn_of_a_chat_reuses_the_answer_too(zoo):
    target = zoo.target("llama")
    engine, request = poisoned_engine(target), make_request(target, ["Hello"], 60)
    tokens = answer(engine, request).tokens
    assert_as_if_cold(
        engine, replace(request, prompt=replace(request.prompt, tokens=[*tokens, 40]))
    )
    assert engine.statistics.reused_prompt_tokens > len(tokens) - 2 * 16


@pytest.mark.parametrize("length", [60, 100])
def test_a_resting_drafts_pages_are_shared_once_its_answer_has_ended(zoo, length):
    target = zoo.target("llama")
    engine, request = poisoned_engine(target), make_request(target, ["Hello"], length)
    tokens = answer(engine, replace(request, speculate=0)).tokens
    assert_as_if_cold(engine, replace(request, prompt=replace(request.prompt, tokens=tokens)))
    assert engine.statistics.reused_prompt_tokens == (len(tokens) - 2) // 16 * 16 - 1


def test_a_resting_drafts_pages_are_not_shared_before_it_has_caught_up(zoo):
    target = zoo.target("llama")
    engine, request = poisoned_engine(target), make_request(target, ["Hello"], 100)
    resting = add(engine, replace(request, speculate=0))
    for _ in range(50):
        engine.step()
    prompt = replace(request.prompt, tokens=[*resting.tokens])
    assert_as_if_cold(engine, replace(request, prompt=prompt, max_new_tokens=8))
    assert engine.statistics.reused_prompt_tokens == 15


def test_a_resting_batch_catches_up_in_passes_no_larger_than_a_prompts(zoo, monkeypatch):
    target, passes = zoo.target("llama"), []
    engine = poisoned_engine(target, max_prefill_tokens=256, cache_tokens=2048)
    monkeypatch.setattr(
        engine.head.drafter, "extend", lambda items: passes.append(sum(len(i.aux) for i in items))
    )
    requests = [make_request(target, [letter], 70, speculate=0) for letter in "abcdefghijkl"]
    finish(engine, *(add(engine, request) for request in requests))
    assert sum(passes) > 12 * 64 and max(passes) <= 256


def test_a_draft_that_fails_on_a_prompt_goes_on_for_the_running_answers(zoo, monkeypatch):
    target = zoo.target("llama")
    engine = poisoned_engine(target)
    running = add(engine, make_request(target, ["a"], 40))
    engine.step()
    arrival = add(engine, make_request(target, ["b"], 40))
    extend = engine.head.drafter.extend

    def faulty(items):
        return 1 / 0 if any(item.sequence is arrival for item in items) else extend(items)

    monkeypatch.setattr(engine.head.drafter, "extend", faulty)
    engine.step()
    assert (running.draft.is_stale, arrival.draft.is_stale) == (False, True)


def test_choices_that_arrive_together_compute_their_prompt_once(zoo):
    target = zoo.target("llama")
    engine, request = make_engine(target), make_request(target, ["a" * 100])
    choices = [add(engine, request) for _ in range(3)]
    finish(engine, *choices)
    assert engine.statistics.reused_prompt_tokens == 2 * (len(request.prompt.tokens) // 16 * 16 - 1)
    for choice in choices:
        assert_same_answer(choice, answer(make_engine(target), request))


def test_pages_without_draft_entries_are_not_shared(zoo, monkeypatch):
    target = zoo.target("llama")
    engine, request = poisoned_engine(target), make_request(target, ["a" * 60])
    with monkeypatch.context() as patch:
        patch.setattr(engine.head.drafter, "extend", lambda committed: 1 / 0)
        answer(engine, request)
    assert_as_if_cold(engine, request)


def test_the_prefix_unused_for_longest_makes_room(zoo):
    target = zoo.target("llama")
    engine = make_engine(target, cache_tokens=8 * 16)

    def reused(letter):
        before = engine.statistics.reused_prompt_tokens
        answer(engine, make_request(target, [letter * 40], 1))  # three full pages
        return engine.statistics.reused_prompt_tokens - before

    assert [reused(letter) for letter in "abacab"] == [0, 0, 47, 0, 47, 15]
    engine.reset_caches()
    assert reused("b") == 0


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_second_question_about_a_picture_skips_the_tower(zoo, family):
    target = zoo.target(family)
    engine = make_engine(target)
    engine.reset_caches()
    answer(engine, make_request(target, [picture(3), "What?"], 1))
    calls = engine.statistics.tower_calls
    answer(engine, make_request(target, ["Unlike before, text comes first.", picture(3)], 1))
    assert engine.statistics.tower_calls == calls > 0


def test_the_image_cache_keeps_the_newest_within_its_size():
    def get(cache, content):
        return cache.get(content, lambda: ImageItem("", [torch.zeros(100)]))

    cache = ImageCache(1000)
    a, b = get(cache, b"a"), get(cache, b"b")
    assert get(cache, b"a") is a
    get(cache, b"c")
    assert (get(cache, b"a") is a, cache.size_bytes) == (True, 800)
    assert get(cache, b"b") is not b
    a.tiles, a.features = [], torch.zeros(1)  # as once it is encoded
    assert cache.size_bytes == 404

    off = ImageCache(0)
    assert (get(off, b"a").digest, off.size_bytes) == (a.digest, 0)
