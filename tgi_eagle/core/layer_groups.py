"""KV cache groups: equal sets of layers, so that full and windowed layers can share one pool."""

from collections.abc import Sequence
from dataclasses import dataclass

_MAX_GROUPS = 6  # each has page tables of its own, and a draft's cache has room for all their pages


@dataclass(frozen=True)
class LayerGroups:
    """A page holds the layers of one group. The first keeps all tokens, the others a window."""

    layers: tuple[tuple[int, ...], ...]  # each group's; the last may be short
    window: int  # the widest of the groups after the first
    page_size: int

    @classmethod
    def of(cls, windows: Sequence[int | None], page_size: int) -> "LayerGroups | None":
        """From each layer's window. None if too few have one to fill a group."""
        count = min(len(windows) // max(1, windows.count(None)), _MAX_GROUPS)
        if count < 2:
            return None
        # Windowed layers fill up the first group, where there would otherwise be padding.
        order = sorted(range(len(windows)), key=lambda layer: windows[layer] is not None)
        size = -(-len(order) // count)
        layers = tuple(tuple(order[start : start + size]) for start in range(0, len(order), size))
        return cls(layers, max(windows[layer] or 0 for layer in order[size:]), page_size)

    @property
    def count(self) -> int:
        return len(self.layers)

    @property
    def size(self) -> int:
        return len(self.layers[0])

    def first_visible_page(self, position: int) -> int:
        """The index in its page table of the first page in the window of a row at `position`."""
        return max(0, position + 1 - self.window) // self.page_size

    def longest(self, cache_tokens: int, chunk: int) -> int:
        """The tokens of one sequence that fit where `cache_tokens` do in all groups.

        `chunk` is the most that it runs in one step.
        """
        pages = self.count * -(-cache_tokens // self.page_size)
        window_pages = 1 + -(-(self.window + chunk) // self.page_size)  # it may begin within one
        return max(cache_tokens, (pages - (self.count - 1) * window_pages) * self.page_size)
