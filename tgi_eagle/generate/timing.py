"""Times one answer as its reader sees it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from router_adapter.batcher import Batcher
from router_adapter.jobs import Job, Speculation, Update


@dataclass(frozen=True)
class TimedAnswer:
    tokens: list[int]
    first_token_seconds: float
    decoding_seconds: float  # from the first token to the last
    speculation: Speculation | None = None

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.decoding_seconds if len(self.tokens) > 1 else 0.0


async def timed_answer(
    batcher: Batcher, job: Job, show: Callable[[Update], None] | None = None
) -> TimedAnswer:
    tokens: list[int] = []
    times = [time.perf_counter()]
    speculation = None
    async for update in batcher.generate(job):
        if update.tokens:
            times.append(time.perf_counter())
            tokens += [token.id for token in update.tokens]
            if show is not None:
                show(update)
        if update.ending:
            speculation = update.ending.speculation
    return TimedAnswer(tokens, times[1] - times[0], times[-1] - times[1], speculation)
