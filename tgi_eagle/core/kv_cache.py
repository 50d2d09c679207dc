"""The paged KV cache: the keys and values that page tables index."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FP8_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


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
        self.graphs: dict[Hashable, Any] = {}  # CUDA graphs, which hold its address
        self.graph_bytes = 0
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

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copies slots in every layer. All are read before any is written."""
        self.entries.index_copy_(3, destinations, self.entries.index_select(3, sources))
