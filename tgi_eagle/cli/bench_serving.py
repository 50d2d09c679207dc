"""`tgi-eagle bench --serving`: what HTTP costs one stream, and what the caches save."""

import asyncio
import base64
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import median
from typing import TYPE_CHECKING, Any

import httpx

from router_adapter.jobs import ChatMessage, Job
from router_adapter.launcher import launch
from router_adapter.service import Service
from router_adapter.settings import Settings
from tgi_eagle.cli.bench_report import Contender
from tgi_eagle.cli.serve import bind
from tgi_eagle.cli.shard import shard_command
from tgi_eagle.cli.timing import TimedAnswer
from tgi_eagle.core.chat import Message
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.options import ModelOptions

if TYPE_CHECKING:
    from tgi_eagle.engine.engine import Engine

_SECOND_QUESTION = "Which colours stand out most, and where?"
_WARM_UP = Job(messages=[ChatMessage("user", ["Count to ten."])], max_new_tokens=8)


async def measure_serving(options: ModelOptions, jobs: list[Job]) -> str:
    """The router runs here. The client and the bare engine take turns in another process."""
    from router_adapter.server import HttpServer

    engine, http = Contender("engine", None), Contender("HTTP", None)
    firsts, seconds = [], []
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside,
        bind("127.0.0.1", 0) as listener,
    ):

        async def ask(way: Callable[[Any, Job], TimedAnswer], where: Any, job: Job) -> TimedAnswer:
            return await asyncio.wrap_future(outside.submit(way, where, job))

        async with launch(shard_command(options)) as batcher:
            listener.listen()
            server, port = HttpServer(Service(batcher, Settings())), listener.getsockname()[1]
            serving = asyncio.create_task(server.serve([listener]))
            ways: list[Any] = [(engine, _ask_engine, options), (http, _ask_router, port)]
            try:
                for _, way, where in ways:
                    await ask(way, where, _WARM_UP)
                for job in jobs:
                    await batcher.shard.clear()
                    ways.reverse()  # so that a machine's drift falls on both alike
                    for contender, way, where in ways:
                        contender.answers.append(await ask(way, where, job))
                    if second := _second_question(job):
                        firsts.append(http.answers[-1].first_token_seconds)
                        seconds.append((await ask(_ask_router, port, second)).first_token_seconds)
            finally:
                server.should_exit = True
                await serving

    lengths = zip(engine.answers, http.answers, strict=True)
    lines = [
        f"Decoding in the engine alone  {engine.decoding_speed:6.1f} tokens/s",
        f"Decoding over HTTP            {http.decoding_speed:6.1f} tokens/s, "
        f"{http.decoding_speed / (engine.decoding_speed or 1):.1%} of that",
        f"Answers of equal length       {sum(len(a.tokens) == len(b.tokens) for a, b in lengths)}"
        f"/{len(jobs)}",
    ]
    if firsts:
        first, later = median(firsts), median(seconds)
        lines += [
            f"First token, new picture      {first:6.3f} s, median",
            f"First token, second question  {later:6.3f} s, {first / later:.1f} times sooner",
        ]
    return "\n".join(lines)


def _second_question(job: Job) -> Job | None:
    *earlier, last = job.messages
    pictures = [part for part in last.parts if not isinstance(part, str)]
    question = replace(last, parts=[*pictures, _SECOND_QUESTION])
    return replace(job, messages=[*earlier, question], max_new_tokens=1) if pictures else None


@cache
def _engine(options: ModelOptions) -> "Engine":
    from tgi_eagle.engine.loading import load_engine

    return load_engine(options)


def _ask_engine(options: ModelOptions, job: Job) -> TimedAnswer:
    from tgi_eagle.engine.request import Request

    engine = _engine(options)
    engine.forget_prompts()
    prompter, started = engine.target.prompter, time.perf_counter()
    chat: list[Message[Any]] = [Message(m.role, list(m.parts)) for m in job.messages]
    prompt = prompter.encode_chat(chat)
    sequence = engine.admit(Request(prompt, job.max_new_tokens or 1))
    times = []
    while not sequence.finish_reason:
        engine.step([sequence])
        if sequence.answer:
            times.append(time.perf_counter())
    if sequence.error:
        raise RequestError(sequence.error)
    tokens = [token.id for token in sequence.answer]
    return TimedAnswer(tokens, times[0] - started, times[-1] - times[0])


def _ask_router(port: int, job: Job) -> TimedAnswer:
    """A chat stream has no token ids, so the answer holds as many zeros."""
    body = {
        "messages": [{"role": m.role, "content": [*map(_part, m.parts)]} for m in job.messages],
        "max_tokens": job.max_new_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with httpx.Client(timeout=None, trust_env=False) as client:
        url, started = f"http://127.0.0.1:{port}/v1/chat/completions", time.perf_counter()
        with client.stream("POST", url, json=body) as response:
            events = [
                (time.perf_counter(), json.loads(line.removeprefix("data: ")))
                for line in response.iter_lines()
                if line.endswith("}")
            ]
    (first, _), (last, ending) = events[0], events[-1]
    if "error" in ending:
        raise RequestError(str(ending["error"]))
    return TimedAnswer([0] * ending["usage"]["completion_tokens"], first - started, last - first)


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:;base64,{base64.b64encode(part).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
