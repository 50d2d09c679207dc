"""The paged cache: who owns which page, and the tensors that the pages index."""

import heapq
from dataclasses import dataclass, field

import torch


@dataclass
class PageTable:
    """One sequence's pages, in order."""

    page_size: int
    pages: list[int] = field(default_factory=list)

    def slot(self, index: int) -> int:
        """The cache slot of the sequence's entry number `index`."""
        page, offset = divmod(index, self.page_size)
        return self.pages[page] * self.page_size + offset


class PagePool:
    """Hands out pages. The target's cache and the draft's share one numbering."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.capacity = pages * page_size
        # Lowest first, so that memory is touched only as far as the load needs.
        self._free = list(range(pages))

    @property
    def free_slots(self) -> int:
        return len(self._free) * self.page_size

    def grow(self, table: PageTable, slots: int) -> bool:
        """Gives `table` room for `slots` entries, or changes nothing and returns False."""
        missing = -(-slots // self.page_size) - len(table.pages)
        if missing > len(self._free):
            return False
        table.pages.extend(heapq.heappop(self._free) for _ in range(missing))
        return True

    def shrink(self, table: PageTable, slots: int) -> None:
        """Takes back the pages that the first `slots` entries do not need."""
        while len(table.pages) > -(-slots // self.page_size):
            heapq.heappush(self._free, table.pages.pop())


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
