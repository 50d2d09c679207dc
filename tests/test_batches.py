"""Random calls, as a router might make them, against a small and crowded cache."""

import random
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, picture
from tests.support.driving import (
    answer,
    make_engine,
    make_request,
    poison_blank_pages,
    token_ids,
    trained_drafter,
)
from tgi_eagle.core.errors import RequestError
from tgi_eagle.shard import engine_loop
from tgi_eagle.shard.batches import BatchError, Batches
from tgi_eagle.shard.engine_loop import MAX_STEPS_AHEAD, EngineLoop, OutputStream, StepError


def varied_requests(target, family, rng):
    """Many of them begin alike."""
    openings = ["", "A shared opening, of more than two pages. "]
    pictures = [picture(0), picture(1), picture(2, (9, 9))] if family in VISION_FAMILIES else ["-"]
    return [
        make_request(
            target,
            [rng.choice(openings), *rng.choices(pictures, k=rng.randrange(3)), rng.choice("abc")],
            rng.choice([1, 2, 9, 30]),
            ignore_eos=False,
            sampling=rng.choice([{}, {"temperature": 0.8, "seed": number}]),
            speculate=rng.choice([None, 0, 2]),
            prompt_logprobs=rng.random() < 0.2,
        )
        for number in range(16)
    ]


class Shard(Batches):
    """Prefill and Decode, for requests that are prepared already."""

    def __init__(self, engine):
        self.loop = EngineLoop(engine)
        super().__init__(engine, self.loop)

    def step(self, batch_id, running, arrivals, burst_seconds=0):
        streams = {request_id: OutputStream() for request_id in arrivals}
        self.merge(batch_id, running, streams)
        before = self.loop.steps_begun if arrivals else None
        self.loop.add([(streams[request_id], arrivals[request_id]) for request_id in arrivals])
        return self.collect(batch_id, before, burst_seconds)


class Driver:
    """Keeps its own books, and holds the shard's against them."""

    def __init__(self, engine, cases, rng):
        self.engine, self.shard, self.cases, self.rng = engine, Shard(engine), cases, rng
        self.batches = {}  # the ids of each one's unfinished requests
        self.expected = {}  # the tokens that each of those has yet to get
        self.next_id = self.completed = 0

    def prefill(self):
        arrivals = {}
        for _ in range(self.rng.randint(1, 4)):
            self.next_id += 1
            request, plain = self.rng.choice(self.cases)
            arrivals[self.next_id] = request
            self.expected[self.next_id] = [(token.id, token.logprob) for token in plain.answer]
        if self.rng.random() < 0.2:
            arrivals[self.next_id] = RequestError("bad")
            self.expected[self.next_id] = [(min(self.engine.target.eos_token_ids), 0.0)]
        self._step(self.next_id, self._some_batches(self.rng.randint(0, 1)), arrivals)

    def decode(self):
        if running := self._some_batches(self.rng.randint(1, 3)):
            self._step(running[0], running, {})
        else:
            with pytest.raises(BatchError):
                self.shard.step(0, [0], {})

    def filter(self):
        for batch_id in self._some_batches(1):
            kept = {i for i in self.batches.pop(batch_id) if self.rng.random() < 0.7}
            assert set(self.shard.keep(batch_id, [*kept, 10**9]).request_ids) == kept
            self.batches |= {batch_id: kept} if kept else {}

    def clear(self):
        doomed = self._some_batches(1) if self.rng.random() < 0.8 else None
        self.shard.clear(doomed)
        self.batches = {i: ids for i, ids in self.batches.items() if i not in (doomed or [i])}

    def assert_books_balance(self):
        held = self.shard._batches
        assert {batch_id: set(batch) for batch_id, batch in held.items()} == self.batches
        self.shard.loop.submit(self._check_pages).result()

    def _check_pages(self):
        streams = [stream for batch in self.shard._batches.values() for stream in batch.values()]
        assert self.engine.sequences.keys() <= {stream.engine_id for stream in streams}
        self.engine.kv_cache.check_integrity(self.engine.sequences.values())
        poison_blank_pages(self.engine, self.engine.head.drafter._cache)

    def _some_batches(self, most):
        return self.rng.sample(sorted(self.batches), min(most, len(self.batches)))

    def _step(self, batch_id, running, arrivals):
        members = set(arrivals).union(*(self.batches.pop(i) for i in running))
        result = self.shard.step(batch_id, running, arrivals)
        for generation in result.generations:
            request_id, tokens = generation.request_id, generation.tokens
            expected = self.expected[request_id]
            assert request_id in members
            assert [*zip(tokens.ids, tokens.logprobs, strict=True)] == expected[: len(tokens.ids)]
            del expected[: len(tokens.ids)]
            assert generation.HasField("generated_text") == (not expected)
            if not expected:
                members.remove(request_id)
                self.completed += 1
        assert set(result.batch.request_ids if result.batch else ()) == members
        self.batches |= {batch_id: members} if members else {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_order_of_calls_gives_solo_answers_and_returns_every_page(zoo, family, seed):
    rng, target = random.Random(f"{family}/{seed}"), zoo.target(family)
    requests = varied_requests(target, family, rng)
    cases = [
        (request, answer(make_engine(target), replace(request, speculate=0)))
        for request in requests
    ]
    limits = {"cache_tokens": 256, "max_prefill_tokens": [11, 40, 256][seed]}
    engine = make_engine(target, trained_drafter(zoo, family), 6, **limits)
    driver = Driver(engine, cases, rng)
    calls = [driver.prefill, driver.decode, driver.filter, driver.clear]
    for call in rng.choices(calls, weights=[10, 84, 4, 2], k=400):
        call()
        driver.assert_books_balance()
    for _ in range(5000):
        if driver.batches:
            driver.decode()
    driver.assert_books_balance()
    assert (driver.batches, engine.kv_cache.pool.free_slots, engine.head.failures) == ({}, 256, 0)
    driver.shard.loop.close(60)
    assert driver.completed > 20
    totals = engine.statistics
    assert totals.reused_prompt_tokens > 0
    assert max(totals.text_trees.by_accepted + totals.image_trees.by_accepted) > 0


def test_a_burst_reports_each_step_and_stops_when_a_request_ends(zoo):
    target = zoo.target("llama")
    requests = {n: make_request(target, [f"{n}"], 6 + 90 * n) for n in range(2)}
    shard = Shard(make_engine(target))
    results = [shard.step(0, [], requests), *(shard.step(0, [0], {}, 60) for _ in range(2))]
    shard.loop.close(60)
    assert [list(result.reports.by_request) for result in results] == [[], [0], [1]]
    for number, request in requests.items():
        own = [g for result in results for g in result.generations if g.request_id == number]
        assert [g.tokens.ids[0] for g in own] == token_ids(answer(make_engine(target), request))


def steps_when_stopped(loop, at_least):
    for _ in range(6000):
        if loop.steps_begun >= at_least:
            break
        time.sleep(0.01)
    time.sleep(0.1)  # in which it would take more steps
    return loop.steps_begun


def test_the_engine_steps_on_between_calls_but_only_so_far(zoo):
    target = zoo.target("llama")
    shard = Shard(make_engine(target))
    shard.step(0, [], {0: make_request(target, ["a"], 100)})
    for collected in range(1, 4):
        bound = collected + MAX_STEPS_AHEAD
        assert steps_when_stopped(shard.loop, bound) == bound
        assert len(shard.step(0, [0], {}).generations) == 1
    shard.loop.close(60)


def test_a_call_that_wakes_late_lets_a_prompt_run_no_further_ahead(zoo, monkeypatch):
    target = zoo.target("llama")
    engine = make_engine(target, max_prefill_tokens=16)
    step, is_waiting = engine.step, threading.Event()

    class LateEvent(threading.Event):
        def wait(self, timeout):
            is_waiting.set()
            steps_when_stopped(shard.loop, MAX_STEPS_AHEAD)
            return super().wait(timeout)

    monkeypatch.setattr(engine, "step", lambda: is_waiting.wait(60) and step())
    late_call = partial(engine_loop._WaitingCall, done=LateEvent())
    monkeypatch.setattr(engine_loop, "_WaitingCall", late_call)
    shard = Shard(engine)
    assert not shard.step(0, [], {0: make_request(target, ["a" * 300], 1)}).generations
    assert steps_when_stopped(shard.loop, 1 + MAX_STEPS_AHEAD) == 1 + MAX_STEPS_AHEAD
    shard.loop.close(60)


def test_an_answer_that_ended_before_a_step_failed_is_delivered(zoo, monkeypatch):
    target = zoo.target("llama")
    engine = make_engine(target)
    step, failed = engine.step, threading.Event()

    def step_or_fail():
        if len(engine.sequences) == 2:
            return step()
        failed.set()
        raise RuntimeError("planted")

    monkeypatch.setattr(engine, "step", step_or_fail)
    shard = Shard(engine)
    shard.step(0, [], {n: make_request(target, [f"{n}"], 3 + 90 * n) for n in range(2)})
    assert failed.wait(60)
    shard.loop.submit(lambda: None).result()  # the failure has been recorded
    assert [list(shard.step(0, [0], {}).reports.by_request) for _ in range(2)] == [[], [0]]
    with pytest.raises(StepError, match="planted"):
        shard.step(0, [0], {})
    shard.loop.close(60)
