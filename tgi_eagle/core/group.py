"""Collectives of a process group, over torch.distributed. Values travel as JSON, never pickled."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from tgi_eagle.core.errors import RankLostError, one_line

Value = TypeVar("Value")

_FRAME_BYTES = 2048  # a length and, but for a step of many prompts, the whole text
_LENGTH_BYTES = 8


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
    values: Any = None  # the one for JSON values, without a timeout
    commands: Any = None  # the same, but with the tensors' timeout on the first member

    def share_out(self, costs: Sequence[int]) -> list[int]:
        """A rank for each job. The dearest goes first, to the rank with the least work so far."""
        owners, work = [0] * len(costs), [0] * self.size
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            owners[index] = work.index(min(work))
            work[owners[index]] += costs[index]
        return owners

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

    def gather(self, tensor: Tensor, destination: int) -> Tensor:
        """`[size, ...]` on that member, and `[0, ...]` on the others. All have one shape."""
        if self.size == 1:
            return tensor[None]
        is_destination = self.rank == destination
        stacked = tensor.new_empty(self.size if is_destination else 0, *tensor.shape)
        parts = list(stacked.unbind()) if is_destination else None
        with _as_rank_lost():
            distributed.gather(tensor, parts, group=self.tensors, group_dst=destination)
        return stacked

    def scatter(self, parts: list[Tensor], tensor: Tensor, source: int) -> Tensor:
        """Fills each member's tensor with its one of the source's parts. The others give none."""
        if self.size == 1:
            return tensor.copy_(parts[0])
        with _as_rank_lost():
            distributed.scatter(tensor, parts or None, group=self.tensors, group_src=source)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fills each member's tensor with the first member's."""
        if self.size > 1:
            with _as_rank_lost():
                distributed.broadcast(tensor, group=self.tensors, group_src=0)
        return tensor

    def broadcast_object(self, value: Value, is_command: bool = False) -> Value:
        """The first member's value. A command times out if the others are not waiting for it."""
        if self.size == 1:
            return value
        received: Value = self._broadcast_json(
            value, 0, self.commands if is_command else self.values
        )
        return received

    def all_gather_object(self, value: Value) -> list[Value]:
        """Each member's value, by rank."""
        if self.size == 1:
            return [value]
        return [self._broadcast_json(value, source, self.values) for source in range(self.size)]

    def _broadcast_json(self, value: object, source: int, group: Any) -> Any:
        """One message, and a second for what does not fit in its frame."""
        text = json.dumps(value, separators=(",", ":")).encode() if self.rank == source else b""
        message = len(text).to_bytes(_LENGTH_BYTES) + text
        received = _broadcast_bytes(message[:_FRAME_BYTES], _FRAME_BYTES, source, group)
        end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])
        if end > _FRAME_BYTES:
            received += _broadcast_bytes(message[_FRAME_BYTES:], end - _FRAME_BYTES, source, group)
        return json.loads(received[_LENGTH_BYTES:end])


def _broadcast_bytes(own: bytes, size: int, source: int, group: Any) -> bytearray:
    buffer = bytearray(own.ljust(size))
    with _as_rank_lost():
        distributed.broadcast(
            torch.frombuffer(buffer, dtype=torch.uint8), group=group, group_src=source
        )
    return buffer


SINGLE_PROCESS = ProcessGroup()
