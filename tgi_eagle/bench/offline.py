"""Offline contenders: each runs in a process of its own, one greedy request at a time."""

import asyncio
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from tgi_eagle.bench.results import BenchRequest, Result, Timed
from tgi_eagle.core.errors import RequestError, SetupError, one_line
from tgi_eagle.core.memory import peak_memory_bytes
from tgi_eagle.core.options import ModelOptions

if TYPE_CHECKING:
    from tgi_eagle.engine.engine import Engine
    from tgi_eagle.verify.baseline import Baseline

Answerer = Callable[[ModelOptions, BenchRequest], Timed]


@dataclass(frozen=True)
class OfflineContender:
    name: str
    answer: Answerer
    options: ModelOptions
    process: Executor

    async def measure(self, requests: Sequence[BenchRequest], result: Result, cached: bool) -> None:
        (request,) = requests
        try:
            timed = await asyncio.wrap_future(
                self.process.submit(self.answer, self.options, request)
            )
        except Exception as error:  # its process may even have been killed for its memory
            raise SetupError(f"{self.name} failed: {one_line(error)}") from error
        result.groups.append([timed])
        result.peak_memory_bytes = await asyncio.wrap_future(self.process.submit(peak_memory_bytes))


@contextmanager
def start_offline(name: str, answer: Answerer, options: ModelOptions) -> Iterator[OfflineContender]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield OfflineContender(name, answer, options, process)


class _Clock:
    """A streamer that notes when the prompt and then each token is handed over."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.monotonic())

    def end(self) -> None:
        pass


@cache
def _baseline(options: ModelOptions) -> "Baseline":
    from tgi_eagle.backends import create_backend
    from tgi_eagle.engine.builder import resolved
    from tgi_eagle.verify.baseline import Baseline

    options, backend = resolved(options), create_backend(options.backend, options)
    return Baseline(options, backend.device, backend.dtype)


def ask_transformers(options: ModelOptions, request: BenchRequest) -> Timed:
    baseline = _baseline(options)
    asked, clock = time.monotonic(), _Clock()
    inputs = baseline.inputs(request.messages)
    ending = {"eos_token_id": None} if request.ignore_eos else {}
    tokens = baseline.greedy(inputs, request.max_new_tokens, streamer=clock, **ending)
    return Timed(baseline.text(tokens), len(tokens), asked, clock.times[1], clock.times[-1])


@cache
def _engine(options: ModelOptions) -> "Engine":
    from tgi_eagle.engine.builder import load_engine

    return load_engine(options)


def ask_engine(options: ModelOptions, request: BenchRequest) -> Timed:
    from tgi_eagle.engine.request import Request

    engine = _engine(options)
    engine.reset_caches()
    asked, times = time.monotonic(), []
    prompt = engine.target.input_processor.encode_chat(request.messages)
    engine.add(Request(prompt, request.max_new_tokens, ignore_eos=request.ignore_eos))
    completion = None
    while completion is None:
        for output in engine.step():
            times.append(time.monotonic())
            completion = output.completion
    if completion.error:
        raise RequestError(completion.error)
    return Timed(
        text=completion.text,
        tokens=len(completion.tokens),
        asked=asked,
        first=times[0],
        last=times[-1],
        steps=completion.stats.steps,
        accepted=completion.stats.accepted,
    )
