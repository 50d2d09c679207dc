"""τ over time, against the figures of the answers themselves."""

import gc
import logging
import threading

import pytest

from tests.support.driving import add, answer, finish, make_engine, make_request, trained_drafter
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.shard.draft_history import MAX_POINTS, STRETCH_SECONDS, DraftHistory


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def engine(zoo):
    return make_engine(zoo.target("gemma3"), trained_drafter(zoo, "gemma3"), speculate=4)


def serve(engine, prompt):
    stats = answer(engine, make_request(engine.target, [prompt])).stats
    assert stats.accepted
    return stats.steps, stats.accepted


def test_each_draft_gets_its_own_steps_and_a_point_from_its_first_moment(zoo, engine, caplog):
    caplog.set_level(logging.INFO, "tgi_eagle")
    statuses, engine.draft_name = [None], "a\nb\udcff"
    history = DraftHistory(engine, lambda: statuses[-1], clock=Clock())
    first = serve(engine, "a")
    history.sample()
    engine.swap_drafter(trained_drafter(zoo, "gemma3"), "learnt")
    statuses.append(LearningStatus(learnt_tokens=900))
    assert [(p.steps, p.accepted) for p in history.points()] == [first, (0, 0)]
    second = serve(engine, "b")
    assert [(p.draft, p.swaps, p.learnt_tokens, p.steps, p.accepted) for p in history.points()] == [
        ("a\nb?", 0, 0, *first),
        ("learnt", 1, 900, *second),
    ]
    assert f'Draft "a\\nb?" steps={first[0]} tau={1 + first[1] / first[0]:.2f}' in caplog.messages


def test_steps_that_may_be_of_either_draft_or_of_a_warm_up_count_for_none(zoo, engine):
    history = DraftHistory(engine, lambda: None, clock=Clock())
    serve(engine, "a")
    history.sample()
    engine.statistics.reset()
    assert [point.steps for point in history.points()] == [0]
    serve(engine, "a")
    engine.swap_drafter(trained_drafter(zoo, "gemma3"), "new")
    assert [point.steps for point in history.points()] == [0, 0]


def test_a_request_without_speculation_does_not_lower_tau(engine):
    history = DraftHistory(engine, lambda: None, clock=Clock())
    plain = add(engine, make_request(engine.target, ["a"], speculate=0))
    fast = add(engine, make_request(engine.target, ["b"]))
    for _ in range(3):
        engine.step()
    history.sample()
    finish(engine, plain, fast)
    (point,) = history.points()
    assert (point.steps, point.accepted) == (fast.stats.steps, fast.stats.accepted)


def test_a_long_history_grows_coarser_and_many_swaps_push_the_oldest_out(engine):
    clock = Clock()
    history = DraftHistory(engine, lambda: None, clock=clock)
    for _ in range(1000):
        clock.now += STRETCH_SECONDS
        engine.statistics.image_trees.by_accepted[2] += 20
        history.sample()
    points = history.points()
    assert MAX_POINTS - 1 <= len(points) <= MAX_POINTS
    assert sum(point.steps for point in points) == 20_000
    assert {point.tokens_per_step for point in points} == {3}
    assert {point.steps for point in points[-50:]} == {40}
    for _ in range(300):
        engine.statistics.draft_swaps += 1
        history.sample()
    assert [point.swaps for point in history.points()] == list(range(301 - MAX_POINTS, 301))


def test_the_thread_ends_with_the_history(engine):
    others = set(threading.enumerate())
    DraftHistory(engine, lambda: None).start()
    gc.collect()
    for thread in set(threading.enumerate()) - others:
        thread.join(60)
        assert not thread.is_alive()
