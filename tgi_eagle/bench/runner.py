"""Starts the contenders, and has them take turns on the same requests."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import TypeVar

from rich.console import Console

from tgi_eagle.bench.external import ExternalContender, made_up_request
from tgi_eagle.bench.offline import (
    Answerer,
    OfflineContender,
    ask_engine,
    ask_transformers,
    start_offline,
)
from tgi_eagle.bench.online import OnlineContender, start_online
from tgi_eagle.bench.pause import PauseCase, PauseResult, measure_pause
from tgi_eagle.bench.results import SPECULATING, BenchRequest, Case, Result, Timed
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.video import Video

_Entrant = TypeVar("_Entrant")

_WARM_UP_TOKENS = 24
_SETTLING_SECONDS = 0.3  # for a server to notice that its text stream was closed
_SECOND_QUESTION = "Which colours stand out most, and where?"


@dataclass(frozen=True)
class Runner:
    online: list[OnlineContender]  # plain decoding comes first
    offline: list[OfflineContender]
    external: list[ExternalContender]

    @classmethod
    async def start(
        cls,
        stack: AsyncExitStack,
        options: ModelOptions,
        sizes: Sequence[int | None],
        offline_names: Sequence[str],
        external: list[ExternalContender],
    ) -> "Runner":
        """One after another, since a shard times its steps as it starts."""
        shards = {"plain": options.without_draft()}
        for size in sizes:
            shards[f"{SPECULATING}{size or 'auto'}"] = replace(options, speculate=size)
        online = [
            await stack.enter_async_context(start_online(name, shard_options))
            for name, shard_options in shards.items()
        ]
        offline_options = replace(options, speculate=sizes[0], num_shard=1)
        offline = [
            stack.enter_context(start_offline(name, _answerer(name), offline_options))
            for name in offline_names
        ]
        return cls(online, offline, external)

    async def run(self, case: Case, requests: list[BenchRequest]) -> None:
        """Fills the case in."""
        contenders: list[OnlineContender | ExternalContender | OfflineContender]
        contenders = [*self.online, *self.external]
        if case.streams == 1:
            contenders += self.offline
        has_pictures = any(request.has_picture for request in requests)
        short = requests[0]._replace(
            max_new_tokens=min(_WARM_UP_TOKENS, requests[0].max_new_tokens)
        )
        case.repeats_in_a_turn = case.streams > len(requests)
        for contender in contenders:
            is_external = isinstance(contender, ExternalContender)
            is_peer = not is_external and contender.name.startswith("llama.cpp")
            case.results.append(
                Result(
                    contender.name,
                    skips_the_tower=has_pictures and is_peer,
                    is_external=is_external,
                )
            )
            warm_up = made_up_request(short, has_pictures) if is_external else short
            await contender.measure([warm_up], Result(""), case.cached)

        entrants, waiting = list(zip(contenders, case.results, strict=True)), cycle(requests)
        groups = case.rounds * math.ceil(len(requests) / case.streams)
        for order in _turns(str(case), groups, entrants):
            group = list(islice(waiting, case.streams))
            for contender, result in order:
                await contender.measure(group, result, case.cached)

    async def pauses(
        self, requests: list[BenchRequest], rounds: int, text_tokens: int
    ) -> PauseCase:
        contenders: list[OnlineContender | ExternalContender] = [*self.online, *self.external]
        results = [PauseResult(c.name, isinstance(c, ExternalContender)) for c in contenders]
        pictures = [request for request in requests if request.has_picture] * rounds
        turns = _turns("pause", len(pictures), list(zip(contenders, results, strict=True)))
        for request, order in zip(pictures, turns, strict=True):
            for contender, result in order:
                (new,) = await contender.uncached([request])
                result.pauses.append(await measure_pause(contender.client, new, text_tokens))
                await asyncio.sleep(_SETTLING_SECONDS)
        return PauseCase(rounds, results)

    async def second_questions(self, requests: list[BenchRequest]) -> str:
        """How much sooner the first token comes for a picture that is not new."""
        contender, waits = self.online[1], []
        for request in requests:
            *earlier, last = request.messages
            if pictures := [part for part in last.parts if not isinstance(part, str)]:
                again = [*earlier, Message[bytes | Video](last.role, [*pictures, _SECOND_QUESTION])]
                await contender.shard.clear()
                waits.append(
                    [
                        await _time_to_first_token(contender, request._replace(messages=messages))
                        for messages in (request.messages, again)
                    ]
                )
        if not waits:
            return "No request has a picture to ask a second question about."
        first, second = map(median, zip(*waits, strict=True))
        return (
            f"The first token takes {first:.3f} s for a new picture, and {second:.3f} s "
            f"for a second question: {first / second:.1f} times sooner."
        )


def _turns(title: str, count: int, entrants: list[_Entrant]) -> Iterator[list[_Entrant]]:
    """The order rotates, so that a machine's drift falls on everyone alike."""
    progress = Console(stderr=True)
    for number in range(count):
        if progress.is_terminal:
            progress.print(f"{title}: {number + 1} of {count}", style="dim", highlight=False)
        first = number % len(entrants)
        yield entrants[first:] + entrants[:first]


async def _time_to_first_token(contender: OnlineContender, request: BenchRequest) -> float:
    timed = await contender.client.ask(request._replace(max_new_tokens=1))
    return timed.first - timed.asked


def _answerer(name: str) -> Answerer:
    if name.startswith("llama.cpp"):
        return partial(_ask_llama_cpp, name)
    return ask_transformers if name == "transformers" else ask_engine


def _ask_llama_cpp(name: str, options: ModelOptions, request: BenchRequest) -> Timed:
    from tgi_eagle.bench.llama_cpp_peer import ask_llama_cpp

    return ask_llama_cpp(name.split()[-1], options, request)
