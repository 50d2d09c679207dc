"""Processes that work in step, over torch.distributed."""

import math
import time
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """Every member must make the same calls in the same order. A group of one does nothing."""

    rank: int = 0
    size: int = 1
    handle: Any = None  # torch's process group

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replaces each member's tensor with the sum of them all."""
        if self.size > 1:
            distributed.all_reduce(tensor, group=self.handle)
        return tensor

    def agree(self, value: Value) -> Value:
        """The first member's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, group=self.handle, group_src=0)
        return values[0]

    def gather(self, value: Value) -> list[Value]:
        """Each member's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.handle)
        return values


ALONE = Group()


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf  # on the clock of `time.monotonic`

    @property
    def seconds_left(self) -> float:
        return self.at - time.monotonic()

    def share(self, of_the_rest: float) -> "Deadline":
        """An earlier one, which comes after this much of the time that is left."""
        if self.at == math.inf:
            return self
        return Deadline(self.at - (1 - of_the_rest) * self.seconds_left)

    def has_passed(self, group: Group = ALONE) -> bool:
        return self.at < math.inf and group.agree(self.seconds_left <= 0)


NEVER = Deadline()
