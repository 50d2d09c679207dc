"""The cost model: how long a step takes, by its rows. It is measured, and kept up to date."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tgi_eagle.speculate import tuning

SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 65536)


class Load(NamedTuple):
    """The sequences of a step."""

    sequences: int
    context_length: float  # their mean


class DraftPass(NamedTuple):
    """One run of a draft's whole loop on a GPU."""

    batch: int
    nodes: int


class DraftPassCosts:
    """Measured at start-up, since the host does not wait for such a pass and cannot time it."""

    def __init__(self, measured: Mapping[DraftPass, float]) -> None:
        self._by_nodes: dict[int, dict[int, float]] = {}
        for (batch, nodes), seconds in sorted(measured.items()):
            self._by_nodes.setdefault(nodes, {})[batch] = seconds
        self.sizes = sorted(self._by_nodes)

    def seconds(self, batch: int, nodes: int) -> float:
        """Both are padded to a measured size. A larger batch than any costs in proportion."""
        by_batch = self._by_nodes[next((n for n in self.sizes if n >= nodes), self.sizes[-1])]
        padded = next((size for size in by_batch if size >= batch), max(by_batch))
        return by_batch[padded] * max(1.0, batch / padded)


class PassCosts(NamedTuple):
    """The seconds of a language model's draft pass and of the target's pass, by their rows."""

    draft: Mapping[int, float]
    target: Mapping[int, float]

    def share(self, rows: int = 1) -> float:
        """Of the target's time that the draft takes for as many rows."""
        return _interpolated(self.draft, rows) / _interpolated(self.target, rows)

    def draft_seconds(self, rows: int) -> float:
        """More rows than were measured cost in proportion."""
        return _interpolated(self.draft, rows) * max(1, rows / max(self.draft))

    def speed_up(self, agreement: float) -> float:
        """Of one stream with the best chain, if each of its tokens is right this often."""
        speed_ups, tokens = [], 1.0
        for depth in range(1, tuning.MAX_DRAFTED + 1):
            tokens += agreement**depth
            seconds = depth * self.draft[1] + _interpolated(self.target, 1 + depth)
            speed_ups.append(tokens * self.target[1] / seconds)
        return max(speed_ups)

    def __str__(self) -> str:
        draft, target = 1e3 * self.draft[1], 1e3 * self.target[1]
        return f"its pass takes {draft:.1f} ms, against the model's {target:.1f} ms"


def _interpolated(seconds: Mapping[int, float], rows: int) -> float:
    return float(np.interp(rows, list(seconds), list(seconds.values())))


class StepCosts:
    """A step takes `pace * (by_size(rows) + (rows * key + sequences * read) * context)`.

    Each row multiplies by its sequence's keys, and each sequence's are read from memory once.
    """

    def __init__(
        self, measured: Mapping[int, float], key_seconds: float = 0.0, read_seconds: float = 0.0
    ) -> None:
        """`measured` has the seconds of two or more sizes. Beyond them, the last slope goes on."""
        sizes = sorted(measured)
        seconds = np.maximum.accumulate([measured[size] for size in sizes])
        middle = len(sizes) // 2 - 1
        slope = (seconds[-1] - seconds[middle]) / (sizes[-1] - sizes[middle])
        beyond = slope * np.maximum(np.array(SIZES) - sizes[-1], 0)
        self._by_size: list[float] = (np.interp(SIZES, sizes, seconds) + beyond).tolist()
        self._key_seconds, self._read_seconds = key_seconds, read_seconds
        self._pace = 1.0
        self._steps = 0
        self._visits = [0] * len(SIZES)
        self._last_seen = [-tuning.COST_STALE_STEPS] * len(SIZES)

    def seconds(self, sizes: Iterable[int], load: Load) -> list[float]:
        """For each of these numbers of rows."""
        reading = load.sequences * load.context_length * self._read_seconds
        by_size, row_attention, seconds = self._by_size, load.context_length * self._key_seconds, []
        for rows in sizes:
            low, toward_high = _between_sizes(rows)
            layers = by_size[low] + toward_high * (by_size[low + 1] - by_size[low])
            seconds.append(self._pace * (layers + reading + rows * row_attention))
        return seconds

    def update(self, rows: int, load: Load, seconds: float) -> float:
        """Returns the ratio of the observed time to the predicted one."""
        (predicted,) = self.seconds([rows], load)
        lowest, highest = tuning.COST_RATIO_LIMITS
        ratio = min(max(seconds / predicted, lowest), highest)
        low, toward_high = _between_sizes(rows)
        self._steps += 1
        for index, weight in ((low, 1 - toward_high), (low + 1, toward_high)):
            if not weight:
                continue
            if self._steps - self._last_seen[index] > tuning.COST_STALE_STEPS:
                self._visits[index] = 0
            self._visits[index] += 1
            if self._visits[index] < tuning.COST_SETTLED_VISITS:
                self._rescale(index, ratio ** (weight / (1 + self._visits[index])))
            else:
                self._rescale(index, ratio ** (weight * tuning.COST_SIZE_RATE))
                self._pace *= ratio ** (weight * tuning.COST_PACE_RATE)
            self._last_seen[index] = self._steps
        attention = (
            rows * self._key_seconds + load.sequences * self._read_seconds
        ) * load.context_length
        correction = ratio ** (self._pace * attention / predicted * tuning.COST_KEY_RATE)
        self._key_seconds *= correction
        self._read_seconds *= correction
        return ratio

    def _rescale(self, index: int, factor: float) -> None:
        """Larger sizes that have not come up lately go along, and more rows never take less."""
        seconds = self._by_size
        for larger in range(index, len(SIZES)):
            if larger > index and self._steps - self._last_seen[larger] <= tuning.COST_STALE_STEPS:
                break
            seconds[larger] *= factor
        own = seconds[index]
        seconds[:index] = [each if each < own else own for each in seconds[:index]]
        seconds[index:] = [each if each > own else own for each in seconds[index:]]


@cache
def _between_sizes(rows: int) -> tuple[int, float]:
    """The index of the size below, and how far it is from there to the next."""
    low = min(bisect_right(SIZES, rows), len(SIZES) - 1) - 1
    return low, min(1.0, (rows - SIZES[low]) / (SIZES[low + 1] - SIZES[low]))
