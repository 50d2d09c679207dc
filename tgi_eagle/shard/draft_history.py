"""τ over time. A thread of its own samples the engine's counters, so a step pays nothing."""

import json
import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

from tgi_eagle.engine.engine import Engine
from tgi_eagle.learn.status import LearningStatus

logger = logging.getLogger(__name__)

MAX_POINTS = 120
# A stretch ends once it has both.
STRETCH_SECONDS = 10
STRETCH_STEPS = 32
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Point:
    """A stretch of traffic under one draft."""

    time: float  # of its last step, or of the swap while it has none; in Unix seconds
    draft: str
    swaps: int  # before it. This tells apart two drafts of one name
    learnt_tokens: int = 0
    steps: int = 0
    accepted: int = 0

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / max(1, self.steps)


class DraftHistory:
    """Safe across threads. It leaves out requests that turned speculation off."""

    def __init__(
        self,
        engine: Engine,
        learning_status: Callable[[], LearningStatus | None],
        logs: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._engine = engine
        self._learning_status = learning_status
        self._logs = logs
        self._clock = clock
        self._lock = threading.Lock()
        self._points: list[Point] = []  # of the stretches that have ended
        self._counted = (0, 0)  # the steps and accepted tokens that are in no later point
        self._begin_draft()

    def start(self) -> None:
        """Samples for as long as anyone holds the history."""
        sample = weakref.WeakMethod(self.sample)
        threading.Thread(target=_repeat, args=[sample], name="history", daemon=True).start()

    def points(self) -> list[Point]:
        """The oldest first. The last is of the draft in use, and may still grow."""
        self.sample()
        with self._lock:
            return [*self._points, self._open] if self._is_shown else [*self._points]

    def sample(self) -> None:
        with self._lock:
            (steps, accepted), (old_steps, old_accepted) = self._count(), self._counted
            # Read after the counts. If it is unchanged, they are all of the same draft. If not,
            # they may be of either, and are left out.
            if self._engine.statistics.draft_swaps != self._open.swaps:
                self._end_stretch()
                self._begin_draft()
            elif self._engine.statistics.text_trees is not self._trees:  # reset by a warm-up
                self._begin_draft()
            elif steps > old_steps:
                self._counted = steps, accepted
                self._add(steps - old_steps, accepted - old_accepted)

    @property
    def _is_shown(self) -> bool:
        """A draft has a point from its first moment."""
        is_first = not self._points or self._points[-1].swaps != self._open.swaps
        return is_first or self._open.steps > 0

    def _begin_draft(self) -> None:
        statistics = self._engine.statistics
        self._trees, swaps = statistics.text_trees, statistics.draft_swaps
        self._opened = self._clock()
        self._open = Point(self._opened, draft_name(self._engine), swaps, self._learnt_tokens())
        self._counted = self._count()

    def _add(self, steps: int, accepted: int) -> None:
        now, point = self._clock(), self._open
        if not point.steps:
            self._opened = now
        steps, accepted = point.steps + steps, point.accepted + accepted
        self._open = Point(now, point.draft, point.swaps, self._learnt_tokens(), steps, accepted)
        if steps >= STRETCH_STEPS and now - self._opened >= STRETCH_SECONDS:
            self._end_stretch()

    def _end_stretch(self) -> None:
        point = self._open
        if self._is_shown:
            self._points.append(point)
        if len(self._points) >= MAX_POINTS:
            _thin(self._points)
        if self._logs and point.steps:
            facts = f"steps={point.steps} tau={point.tokens_per_step:.2f}"
            if point.learnt_tokens:
                facts += f" learnt_tokens={point.learnt_tokens}"
            logger.info("Draft %s %s", json.dumps(point.draft), facts)
        self._open = replace(point, steps=0, accepted=0)

    def _count(self) -> tuple[int, int]:
        """The steps and the accepted tokens so far."""
        steps = accepted = 0
        for trees in (self._engine.statistics.image_trees, self._engine.statistics.text_trees):
            for gain, count in dict(trees.by_accepted).items():  # a copy, as the engine counts on
                steps += count
                accepted += gain * count
        return steps - self._engine.statistics.opted_out_steps, accepted

    def _learnt_tokens(self) -> int:
        status = self._learning_status()
        return 0 if status is None else status.learnt_tokens


def draft_name(engine: Engine) -> str:
    """As UTF-8 can hold it, which a folder's name need not be."""
    return engine.draft_name.encode(errors="replace").decode()


def _thin(points: list[Point]) -> None:
    """Joins the two smallest neighbours of one draft in the older half, or drops the oldest."""
    pairs = [i for i in range(len(points) // 2) if points[i].swaps == points[i + 1].swaps]
    if not pairs:
        del points[0]
        return
    first = min(pairs, key=lambda i: points[i].steps + points[i + 1].steps)
    older, newer = points[first : first + 2]
    steps, accepted = older.steps + newer.steps, older.accepted + newer.accepted
    points[first : first + 2] = [replace(newer, steps=steps, accepted=accepted)]


def _repeat(weak_method: weakref.WeakMethod[Callable[[], None]]) -> None:
    while (method := weak_method()) is not None:
        method()
        del method
        time.sleep(_SAMPLE_SECONDS)
