"""Collectives of a process group, over torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from tgi_eagle.core.errors import RankLostError, one_line

Value = TypeVar("Value")


@contextmanager
def _as_rank_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"another rank died or fell silent: {one_line(error)[:300]}") from error


@dataclass(frozen=True)
class ProcessGroup:
    """Every member must make the same calls in the same order. A group of one does nothing."""

    rank: int = 0
    size: int = 1
    tensors: Any = None  # torch's process group for tensors on the device
    values: Any = None  # the one for Python objects, without a timeout
    commands: Any = None  # the same, but with the tensors' timeout on the first member

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replaces each member's tensor with the sum of them all."""
        if self.size > 1:
            with _as_rank_lost():
                distributed.all_reduce(tensor, group=self.tensors)
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Each member's tensor, by rank. All have one shape."""
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with _as_rank_lost():
            distributed.all_gather(parts, tensor, group=self.tensors)
        return parts

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fills each member's tensor with the first member's."""
        if self.size > 1:
            with _as_rank_lost():
                distributed.broadcast(tensor, group=self.tensors, group_src=0)
        return tensor

    def broadcast_object(self, value: Value, is_command: bool = False) -> Value:
        """The first member's value. A command times out if the others are not waiting for it."""
        values = [value]
        if self.size > 1:
            with _as_rank_lost():
                group = self.commands if is_command else self.values
                distributed.broadcast_object_list(values, group=group, group_src=0)
        return values[0]

    def all_gather_object(self, value: Value) -> list[Value]:
        """Each member's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with _as_rank_lost():
                distributed.all_gather_object(values, value, group=self.values)
        return values


SINGLE_PROCESS = ProcessGroup()
