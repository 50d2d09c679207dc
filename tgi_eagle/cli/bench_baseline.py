"""The benchmark's outside baseline: transformers' `generate` in float32, in its own process."""

import time
from functools import cache
from typing import TYPE_CHECKING, Any

from router_adapter.jobs import Job
from tgi_eagle.cli.timing import TimedAnswer
from tgi_eagle.core.chat import Message
from tgi_eagle.core.options import ModelOptions

if TYPE_CHECKING:
    from tgi_eagle.shims.baseline import Baseline


class _Clock:
    """A streamer that notes when the prompt and then each token is handed over."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@cache
def _load(model_id: str, revision: str | None, max_image_edge: int | None) -> "Baseline":
    from tgi_eagle.shims.baseline import Baseline

    return Baseline(model_id, revision, max_image_edge)


def transformers_answer(options: ModelOptions, job: Job) -> TimedAnswer:
    baseline = _load(options.model_id, options.revision, options.max_image_edge)
    started, clock = time.perf_counter(), _Clock()
    chat: list[Message[Any]] = [Message(m.role, list(m.parts)) for m in job.messages]
    tokens = baseline.greedy(baseline.inputs(chat), job.max_new_tokens or 1, streamer=clock)
    return TimedAnswer(tokens, clock.times[1] - started, clock.times[-1] - clock.times[1])
