"""A time by which some work should end."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf  # on the clock of `time.monotonic`

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self.at

    def share(self, of_the_rest: float) -> "Deadline":
        """An earlier one, which comes after this much of the time that is left."""
        now = time.monotonic()
        return self if self.at == math.inf else Deadline(now + of_the_rest * (self.at - now))


NEVER = Deadline()
