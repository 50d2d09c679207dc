"""How long a step takes on this machine, by its rows: measured at start-up, and kept up to date."""

from bisect import bisect_right
from collections.abc import Mapping

import numpy as np

SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 65536)

_STALE_STEPS = 40
_SETTLED_VISITS = 6  # until then, a size that was stale takes all the blame for a ratio
# How much of a surprise is put down to the whole machine, to this size, and to attention.
_PACE_RATE, _SIZE_RATE, _KEY_RATE = 0.1, 0.05, 0.05


class StepCosts:
    """A step takes `pace * (by_size(rows) + rows * context * key_seconds)`."""

    def __init__(self, measured: Mapping[int, float], key_seconds: float = 0.0) -> None:
        """`measured` has the seconds of two or more sizes. Beyond them, the last slope goes on."""
        sizes = sorted(measured)
        seconds = np.maximum.accumulate([measured[size] for size in sizes])
        slope = (seconds[-1] - seconds[len(sizes) // 2 - 1]) / (
            sizes[-1] - sizes[len(sizes) // 2 - 1]
        )
        beyond = slope * np.maximum(np.array(SIZES) - sizes[-1], 0)
        self._by_size: list[float] = (np.interp(SIZES, sizes, seconds) + beyond).tolist()
        self._key_seconds = key_seconds
        self._pace = 1.0
        self._steps = 0
        self._visits = [0] * len(SIZES)
        self._last_seen = [-_STALE_STEPS] * len(SIZES)

    def seconds(self, rows: int, context_length: float) -> float:
        low, toward_high = _between_sizes(rows)
        below, above = self._by_size[low : low + 2]
        attention = rows * context_length * self._key_seconds
        return self._pace * (below + toward_high * (above - below) + attention)

    def note(self, rows: int, context_length: float, seconds: float) -> float:
        """Returns how long the step took, against what was expected."""
        expected = self.seconds(rows, context_length)
        ratio = min(max(seconds / expected, 0.5), 1.5)  # one stall must not count for much
        low, toward_high = _between_sizes(rows)
        self._steps += 1
        for index, weight in ((low, 1 - toward_high), (low + 1, toward_high)):
            if not weight:
                continue
            if self._steps - self._last_seen[index] > _STALE_STEPS:
                self._visits[index] = 0
            self._visits[index] += 1
            if self._visits[index] < _SETTLED_VISITS:
                self._rescale(index, ratio ** (weight / (1 + self._visits[index])))
            else:
                self._rescale(index, ratio ** (weight * _SIZE_RATE))
                self._pace *= ratio ** (weight * _PACE_RATE)
            self._last_seen[index] = self._steps
        attention_share = self._pace * rows * context_length * self._key_seconds / expected
        self._key_seconds *= ratio ** (attention_share * _KEY_RATE)
        return ratio

    def _rescale(self, index: int, factor: float) -> None:
        """Larger sizes that have not come up lately go along, and more rows never take less."""
        seconds = self._by_size
        for larger in range(index, len(SIZES)):
            if larger > index and self._steps - self._last_seen[larger] <= _STALE_STEPS:
                break
            seconds[larger] *= factor
        own = seconds[index]
        seconds[:index] = [each if each < own else own for each in seconds[:index]]
        seconds[index:] = [each if each > own else own for each in seconds[index:]]


def _between_sizes(rows: int) -> tuple[int, float]:
    """The index of the size below, and how far it is from there to the next."""
    low = min(bisect_right(SIZES, rows), len(SIZES) - 1) - 1
    return low, min(1.0, (rows - SIZES[low]) / (SIZES[low + 1] - SIZES[low]))
