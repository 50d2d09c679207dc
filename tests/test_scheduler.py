"""No request holds another up, and none starves. All of it is counted in steps, not time."""

import math
from dataclasses import replace

import pytest

from tests.support.checkpoints import picture
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    served_engine,
)
from tests.support.gpu import PLACES, cuda_target
from tgi_eagle.engine import encoder_queue
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.prompt import Prompt

BUDGET = 32


def text(length, max_new_tokens=4, first=30):
    tokens = [first, *(30 + index % 90 for index in range(length - 1))]
    return Request(Prompt(tokens), max_new_tokens, ignore_eos=True)


def choices(request):
    return [replace(request, sampling=SamplingParams(do_sample=True, seed=n)) for n in range(8)]


def tiled(target, seed=0):
    return make_request(target, [picture(seed + n, (64, 64)) for n in range(3)], 4)


@pytest.fixture
def engine(zoo, monkeypatch):
    monkeypatch.setattr(encoder_queue, "SLICE_SECONDS", math.inf)  # so a tile is one slice
    engine = served_engine(zoo, "idefics3", max_batch_total_tokens=2048)
    engine.configure(replace(engine.limits, max_prefill_tokens=BUDGET))
    engine.reset_caches()
    return engine


HEAVY = {
    "tiles": lambda target: [tiled(target)],
    "long": lambda target: [text(480)],
    "n=8, long": lambda target: choices(text(480)),
    "n=8, tiles": lambda target: choices(tiled(target)),
    "all": lambda target: [tiled(target), text(470, first=31), *choices(text(480))],
}


@pytest.mark.parametrize("arrival", [0, 1, 2, 7])
@pytest.mark.parametrize("load", HEAVY)
def test_beside_heavy_work_a_short_request_begins_at_once_and_streams_move(engine, load, arrival):
    stream = add(engine, replace(text(3, 400), speculate=0))
    engine.step()
    heavy = [add(engine, request) for request in HEAVY[load](engine.target)]
    for _ in range(arrival):
        engine.step()
    # Its one full page is the long prompts' first.
    short = add(engine, text(20))
    tiles = engine.statistics.tower_calls
    engine.step()
    assert short.answer and not any(each.answer for each in heavy)
    assert engine.statistics.tower_calls == tiles

    steps = 2 + arrival
    while not all(each.answer for each in heavy):
        engine.step()
        steps += 1
    assert len(stream.answer) == steps
    assert engine.statistics.preemptions == 0


def test_the_end_of_a_long_prompt_does_not_take_a_short_ones_right_of_way(engine):
    engine.add(text(480))
    engine.add(text(2 * BUDGET, first=31))
    engine.step()
    engine.step()
    short = add(engine, text(5, first=40))
    engine.step()
    assert short.answer


def test_a_prompt_that_is_preempted_while_it_waits_counts_its_reused_tokens_once(zoo):
    engine = served_engine(zoo, "llama", max_batch_total_tokens=256)
    answer(engine, text(100, 1))
    requests = [text(10, 130, first=35), text(10, 100, first=36), text(250, 2)]
    sequences = [add(engine, request) for request in requests]
    finish(engine, *sequences)
    assert engine.statistics.preemptions > 0
    reported = sum(sequence.reused_prompt_tokens for sequence in sequences)
    assert engine.statistics.reused_prompt_tokens == reported > 0


@pytest.mark.parametrize(("load", "tiles"), [("n=8, long", 0), ("n=8, tiles", 15)])
def test_choices_share_their_prompts_work_and_its_pages(engine, load, tiles):
    requests = HEAVY[load](engine.target)
    sequences, length, steps = [add(engine, r) for r in requests], len(requests[0].prompt.tokens), 0
    while not all(each.answer for each in sequences):
        engine.step()
        steps += 1
    assert engine.statistics.tower_calls == tiles
    assert engine.statistics.reused_prompt_tokens == 7 * ((length - 1) // 16 * 16 - 1)
    assert steps <= tiles + length // BUDGET + 1 + 7
    finish(engine, *sequences)
    assert_same_answer(sequences[5], answer(make_engine(engine.target), requests[5]))


@pytest.mark.parametrize(("load", "slices"), [("long", 15), ("tiles", 15 + 5)])
@pytest.mark.parametrize("length", [BUDGET // 4, BUDGET, 2 * BUDGET])
def test_a_flood_of_shorter_prompts_does_not_starve_a_long_one(engine, load, slices, length):
    (long,) = (add(engine, request) for request in HEAVY[load](engine.target))
    for step in range(3 * slices):
        for number in range(4):
            engine.add(text(length, 1, first=31 + (4 * step + number) % 200))
        engine.step()
    assert long.answer


def test_prompts_that_begin_alike_do_not_compute_their_common_part_twice(engine):
    longer, shorter = text(480), text(400)
    shorter = replace(shorter, prompt=Prompt([*shorter.prompt.tokens[:-20], *[200] * 20]))
    engine.configure(replace(engine.limits, max_prefill_tokens=128))
    sequences = [add(engine, longer), add(engine, shorter)]
    finish(engine, *sequences)
    # They take turns, and each turn repeats less than a page.
    assert engine.statistics.reused_prompt_tokens >= 380 - 4 * 16
    for sequence in sequences:
        assert_same_answer(sequence, answer(make_engine(engine.target), sequence.request))


@pytest.mark.parametrize("place", PLACES)
def test_on_a_gpu_all_prompts_ask_for_their_pictures_and_others_get_the_step(zoo, place):
    target, submitted = cuda_target(zoo, "idefics3", place), []
    engine = make_engine(target, max_prefill_tokens=BUDGET, prefix_caching=False)
    engine._encoder_queue.submit = lambda sequence, placed: submitted.append(placed)

    def schedule():
        submitted.clear()
        work = engine._scheduler.schedule(list(engine.sequences.values()), engine.limits)
        return [(item.sequence, item.tokens) for item in work]

    many, one = add(engine, tiled(target)), add(engine, make_request(target, [picture(5)]))
    assert schedule() == []
    assert submitted == [one.prompt.images[0], many.prompt.images[0]]  # the least work first

    late = add(engine, make_request(target, ["x" * BUDGET, picture(6)]))
    short = add(engine, text(5))
    assert schedule() == [(short, 5)]
    assert submitted[2:] == late.prompt.images  # which its second chunk will need
    engine.abort(short.id)
    assert schedule() == [(late, BUDGET)]
    assert len(submitted) == 3
