"""Starts the contenders, and has them take turns on the same requests."""

import math
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import median

from rich.console import Console

from tgi_eagle.bench.offline import (
    Answerer,
    OfflineContender,
    ask_engine,
    ask_transformers,
    start_offline,
)
from tgi_eagle.bench.online import OnlineContender, start_online
from tgi_eagle.bench.report import SPECULATING
from tgi_eagle.bench.results import BenchRequest, Case, Result, Timed
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.chat import Message

_WARM_UP_TOKENS = 24
_SECOND_QUESTION = "Which colours stand out most, and where?"


@dataclass(frozen=True)
class Runner:
    online: list[OnlineContender]  # plain decoding comes first
    offline: list[OfflineContender]

    @classmethod
    async def start(
        cls,
        stack: AsyncExitStack,
        options: ModelOptions,
        sizes: Sequence[int | None],
        offline_names: Sequence[str],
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
        return cls(online, offline)

    async def run(
        self, case: Case, requests: list[BenchRequest], rounds: int, cached: bool
    ) -> None:
        """Fills the case in."""
        contenders: list[OnlineContender | OfflineContender] = list(self.online)
        if case.streams == 1:
            contenders += self.offline
        messages = [message for request in requests for message in request.messages]
        has_images = any(isinstance(part, bytes) for each in messages for part in each.parts)
        case.results = [
            Result(each.name, skips_the_tower=has_images and each.name.startswith("llama.cpp"))
            for each in contenders
        ]
        short = requests[0]._replace(
            max_new_tokens=min(_WARM_UP_TOKENS, requests[0].max_new_tokens)
        )
        for contender in contenders:
            await contender.measure([short], Result(""), cached)

        progress, waiting = Console(stderr=True), cycle(requests)
        groups = rounds * math.ceil(len(requests) / case.streams)
        for number in range(groups):
            if progress.is_terminal:
                progress.print(f"{case}: {number + 1} of {groups}", style="dim", highlight=False)
            group = list(islice(waiting, case.streams))
            # Turns rotate, so that a machine's drift falls on everyone alike.
            for turn in range(number, number + len(contenders)):
                index = turn % len(contenders)
                await contenders[index].measure(group, case.results[index], cached)

    async def second_questions(self, requests: list[BenchRequest]) -> str:
        """How much sooner the first token comes for a picture that is not new."""
        contender, waits = self.online[1], []
        for request in requests:
            *earlier, last = request.messages
            if pictures := [part for part in last.parts if not isinstance(part, str)]:
                again = [*earlier, Message[bytes](last.role, [*pictures, _SECOND_QUESTION])]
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


async def _time_to_first_token(contender: OnlineContender, request: BenchRequest) -> float:
    timed = await contender.ask(request._replace(max_new_tokens=1))
    return timed.first - timed.asked


def _answerer(name: str) -> Answerer:
    if name.startswith("llama.cpp"):
        return partial(_ask_llama_cpp, name)
    return ask_transformers if name == "transformers" else ask_engine


def _ask_llama_cpp(name: str, options: ModelOptions, request: BenchRequest) -> Timed:
    from tgi_eagle.bench.llama_cpp_peer import ask_llama_cpp

    return ask_llama_cpp(name.split()[-1], options, request)
