"""The keys and values that page tables index."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int

    @property
    def slot_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * torch.float32.itemsize


class KVCache:
    """One network's keys and values."""

    def __init__(self, shape: CacheShape, slots: int) -> None:
        # [layers, key or value, kv_heads, slots, head_dim]
        self.entries = torch.empty(shape.layers, 2, shape.kv_heads, slots, shape.head_dim)

    def move(self, sources: list[int], destinations: list[int]) -> None:
        """Copies slots in order, in every layer."""
        for source, destination in zip(sources, destinations, strict=True):
            if source != destination:
                self.entries[:, :, :, destination] = self.entries[:, :, :, source]
