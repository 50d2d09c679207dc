"""How long a running text stream stands still while another request's picture is read."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tgi_eagle.bench.chat_client import ChatClient, StatusError
from tgi_eagle.bench.comparison import Comparison, compare
from tgi_eagle.bench.results import BenchRequest, Timed
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message

_STORY = "Write a very long story about a lighthouse keeper, in many chapters."


class Pause(NamedTuple):
    longest_gap_seconds: float
    is_covered: bool  # the text was still running when the picture's answer began
    picture: Timed


@dataclass
class PauseResult:
    name: str
    is_external: bool
    pauses: list[Pause] = field(default_factory=list)

    @property
    def longest_gap_seconds(self) -> float:
        return _median_gap(self.pauses)

    @property
    def first_token_seconds(self) -> float:
        return median(pause.picture.first - pause.picture.asked for pause in self.pauses)


@dataclass
class PauseCase:
    rounds: int
    results: list[PauseResult]  # plain decoding comes first

    def against_plain(self, result: PauseResult) -> Comparison | None:
        """Above 1, its gaps are the longer."""
        return compare(result.pauses, self.results[0].pauses, _median_gap, self.rounds)


async def measure_pause(client: ChatClient, request: BenchRequest, text_tokens: int) -> Pause:
    """Sends the picture once the text has begun, and leaves the text once it has gone on."""
    story = BenchRequest(
        location="the text stream of --pause",
        messages=[Message("user", [_STORY])],
        max_new_tokens=text_tokens,
        ignore_eos=True,
    )
    try:
        return await _pause_of(client, story, request)
    except StatusError as error:
        if error.status not in (400, 422):
            raise
    # A server that refuses `ignore_eos` may still write for long enough.
    return await _pause_of(client, story._replace(ignore_eos=False), request)


async def _pause_of(client: ChatClient, story: BenchRequest, request: BenchRequest) -> Pause:
    async with aclosing(client.stream(story)) as chunks:
        first = await anext((chunk async for chunk in chunks if chunk.text), None)
        if first is None:
            raise SetupError(f"{story.location}: {client.name} wrote no text")
        arrivals = [first.arrived]
        reading = asyncio.create_task(client.ask(request._replace(max_new_tokens=1)))
        try:
            async for chunk in chunks:
                if chunk.event.choices:  # even without text: past its end, a story may have none
                    arrivals.append(chunk.arrived)
                    if reading.done():
                        break
            picture = await reading
        finally:
            reading.cancel()
    gaps = [later - earlier for earlier, later in pairwise(arrivals) if earlier < picture.first]
    return Pause(max(gaps, default=0.0), arrivals[-1] >= picture.first, picture)


def _median_gap(pauses: Sequence[Pause]) -> float:
    return median(pause.longest_gap_seconds for pause in pauses)
