"""How much faster one contender is than another, and whether the noise could explain it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from tgi_eagle.bench.results import Result, decoding_speed, overall_speed

Turn = TypeVar("Turn")

_PARTS_OF_ONE_ROUND = 4
_ENOUGH_SAMPLES = 4


@dataclass(frozen=True)
class Comparison:
    ratio: float
    samples: Sequence[float]  # the same ratio within each round, or each part of the only round
    spread_over: str = "rounds"

    @property
    def is_different(self) -> bool | None:
        """None if there is no spread to judge by."""
        if len(self.samples) < 2:
            return None
        low, high = min(self.samples), max(self.samples)
        if low <= 1 <= high:
            return False
        # Two or three samples often fall on one side by chance, so they must also be close.
        return len(self.samples) >= _ENOUGH_SAMPLES or abs(math.log(self.ratio)) > math.log(
            high / low
        )

    @property
    def spread(self) -> str:
        if self.is_different is None:
            return "no spread"
        return f"{min(self.samples):.2f}-{max(self.samples):.2f}"

    def __str__(self) -> str:
        verdict = "no difference" if self.is_different is False else f"{self.ratio:.2f}x"
        return f"{verdict} ({self.spread})"

    def as_json(self) -> dict[str, Any]:
        return {
            "ratio": self.ratio,
            "samples": list(self.samples),
            "spread_over": self.spread_over,
            "is_different": self.is_different,
        }


def compare(
    ours: Sequence[Turn],
    theirs: Sequence[Turn],
    speed: Callable[[Sequence[Turn]], float],
    rounds: int,
) -> Comparison | None:
    """Turns with one index had the same requests. None if either side was too quick to time."""
    if min(speed(ours), speed(theirs)) <= 0:
        return None
    parts = rounds if rounds > 1 else min(_PARTS_OF_ONE_ROUND, len(ours))
    bounds = [len(ours) * part // parts for part in range(parts + 1)]
    pairs = [
        (speed(ours[start:stop]), speed(theirs[start:stop])) for start, stop in pairwise(bounds)
    ]
    return Comparison(
        ratio=speed(ours) / speed(theirs),
        samples=[our / their for our, their in pairs if min(our, their) > 0],
        spread_over="rounds" if rounds > 1 else "parts of one round",
    )


def whole_request(ours: Result, theirs: Result, rounds: int) -> Comparison | None:
    """In tokens a second, since seconds alone would reward whoever says less."""
    if ours.skips_the_tower or theirs.skips_the_tower:
        return None
    return compare(ours.groups, theirs.groups, overall_speed, rounds)


def decoding(ours: Result, theirs: Result, rounds: int) -> Comparison | None:
    return compare(ours.groups, theirs.groups, decoding_speed, rounds)
