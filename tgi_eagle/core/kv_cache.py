"""The paged KV cache: the keys and values that page tables index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FP8_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_MIN_PADDED_MOVES = 16


@dataclass(frozen=True)
class KVCacheShape:
    layers: int
    kv_heads: int
    head_dim: int

    @property
    def slot_elements(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim


class KVCache:
    """One network's keys and values."""

    def __init__(
        self,
        shape: KVCacheShape,
        slots: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        scales: Sequence[tuple[float, float]] | None = None,
    ) -> None:
        """In 8 bits, each layer's keys and values are stored divided by its two `scales`."""
        self.dtype = dtype
        self.scales = scales or [(1.0, 1.0)] * shape.layers
        self.spare_slot = slots  # for the rows that only pad a step
        self._moves: list[tuple[int, int]] = []  # queued
        # [layers, key or value, kv_heads, slots, head_dim]. PyTorch can do little with fp8 itself.
        self.entries = torch.empty(
            (shape.layers, 2, shape.kv_heads, slots + 1, shape.head_dim),
            device=device,
            dtype=torch.uint8 if dtype.itemsize == 1 else dtype,
        )

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are `[rows, kv_heads, head_dim]`."""
        for entries, rows, scale in zip(
            self.entries[layer], (keys, values), self.scales[layer], strict=True
        ):
            if self.dtype.itemsize == 1:
                limit = torch.finfo(self.dtype).max
                rows = (rows.float() / scale).clamp_(-limit, limit).to(self.dtype).view(torch.uint8)
            entries.index_copy_(1, slots, rows.transpose(0, 1))

    def read(self, layer: int, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Keys and values, each `[kv_heads, slots, head_dim]`."""
        keys, values = self.entries[layer].index_select(2, slots).view(self.dtype).to(dtype)
        if self.dtype.itemsize > 1:
            return keys, values
        return keys * self.scales[layer][0], values * self.scales[layer][1]

    # Edits wait for the next pass, and travel with its inputs, to the device and to other ranks.

    def queue_moves(self, moves: list[tuple[int, int]]) -> None:
        """From a slot to another, in every layer. All are read before any is written."""
        self._moves += moves

    @property
    def has_edits(self) -> bool:
        return bool(self._moves)

    def edits_fit(self, step_rows: int) -> bool:
        """Whether `take_edits` can pad them for a step of this size."""
        return len(self._moves) <= _padded_moves(step_rows)

    def take_edits(self, step_rows: int | None = None) -> list[NDArray[np.int64]]:
        """Empties the queue. With `step_rows`, the shapes depend on that alone, as graphs need."""
        moves, self._moves = self._moves, []
        length = len(moves) if step_rows is None else _padded_moves(step_rows)
        padded = np.full((2, length), self.spare_slot, np.int64)
        padded.T[: len(moves)] = np.reshape(moves, (-1, 2))
        return [padded]

    def apply_edits(self, edits: Sequence[Tensor]) -> None:
        """Takes what `take_edits` gave, on the device. It never waits for that."""
        (moves,) = edits  # [source or destination, moves]
        if not moves.numel():
            return
        if self.entries.is_cpu:
            sources, destinations = moves
            self.entries.index_copy_(3, destinations, self.entries.index_select(3, sources))
            return
        # Along any dimension but the first, PyTorch launches a kernel for each 2 GiB of the cache.
        heads = self.entries.flatten(0, 3)  # [layers * 2 * kv_heads * slots, head_dim]
        firsts = torch.arange(0, len(heads), self.entries.shape[3], device=heads.device)
        sources, destinations = (moves[:, None] + firsts[:, None]).flatten(1)
        heads.index_copy_(0, destinations, heads.index_select(0, sources))


def _padded_moves(step_rows: int) -> int:
    return max(_MIN_PADDED_MOVES, step_rows // 2)
