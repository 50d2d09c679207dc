"""The KV cache of a model whose sliding window layers keep only their window.

Steps name the pages of the first group of layers. A map on the device gives, for each of those,
the page that holds the same tokens for each other group. An entry is left as it is when its pages
are given back: it then names pages that were once written, at positions that no row sees.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache, KVCacheShape
from tgi_eagle.core.layer_groups import LayerGroups
from tgi_eagle.core.step import Step

# A decoding sequence maps up to four pages for its tree, even if only the root then runs.
_MAPPINGS_A_ROW = 4
_PADDED_MAPPINGS = 128 * _MAPPINGS_A_ROW


class WindowedKVCache(KVCache):
    def __init__(
        self,
        groups: LayerGroups,
        shape: KVCacheShape,
        slots: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        scales: Sequence[tuple[float, float]] | None = None,
    ) -> None:
        """`shape` and `scales` are the whole model's. `slots` are whole pages, of any group."""
        super().__init__(replace(shape, layers=groups.size), slots, device, dtype)
        self._page_size = groups.page_size
        self._spare_page = slots // groups.page_size
        self._mappings: dict[int, Sequence[int]] = {}  # queued
        # [groups, pages + 1]. The first row stays as it is, and so does the spare slot's page.
        self._map = torch.arange(self._spare_page + 1, device=device).repeat(groups.count, 1)
        self._views: list[KVCache] = [copy(self) for _ in groups.layers]  # of the same entries
        if scales:
            for view, layers in zip(self._views, groups.layers, strict=True):
                view.scales = [scales[layer] for layer in layers]

    def by_group(self, step: Step) -> list[tuple[Step, KVCache]]:
        """What each group's attention takes. Layers are numbered within their group there."""
        rows, branches = len(step.slots), step.branch_slots.shape
        slots = self._translate(torch.cat([step.slots, step.branch_slots.flatten()]))
        tables = _look_up(self._map[1:], step.page_table)
        steps = [
            replace(
                step, slots=own[:rows], branch_slots=own[rows:].view(branches), page_table=table
            )
            for own, table in zip(slots[1:], tables, strict=True)
        ]
        return list(zip([step, *steps], self._views, strict=True))

    def queue_mapping(self, page: int, window_pages: Sequence[int]) -> None:
        """From a page of the first group, to one for each of the others."""
        self._mappings[page] = window_pages

    @property
    def has_edits(self) -> bool:
        return super().has_edits or bool(self._mappings)

    def edits_fit(self, step_rows: int) -> bool:
        return super().edits_fit(step_rows) and len(self._mappings) <= _padded_mappings(step_rows)

    def take_edits(self, step_rows: int | None = None) -> list[NDArray[np.int64]]:
        columns = [(page, *others) for page, others in self._mappings.items()]
        self._mappings = {}
        length = len(columns) if step_rows is None else _padded_mappings(step_rows)
        padded = np.full((len(self._map), length), self._spare_page, np.int64)
        padded.T[: len(columns)] = np.reshape(columns, (-1, len(self._map)))
        return [*super().take_edits(step_rows), padded]

    def apply_edits(self, edits: Sequence[Tensor]) -> None:
        moves, mappings = edits  # [source or destination, moves] and [groups, mappings]
        # The moves come first: a page that one reads may since have gone to another sequence.
        super().apply_edits([self._translate(moves).transpose(0, 1).flatten(1)])
        self._map.index_copy_(1, mappings[0], mappings)

    def _translate(self, slots: Tensor) -> Tensor:
        """The first group's slots `[...]`, to every group's `[groups, ...]`."""
        pages = _look_up(self._map, slots // self._page_size)
        return torch.add(slots % self._page_size, pages, alpha=self._page_size)


def _look_up(page_map: Tensor, pages: Tensor) -> Tensor:
    """`[groups, pages + 1]` at `[...]`, to a contiguous `[groups, ...]`."""
    return page_map.index_select(1, pages.flatten()).view(len(page_map), *pages.shape)


def _padded_mappings(step_rows: int) -> int:
    return min(_MAPPINGS_A_ROW * step_rows, max(_PADDED_MAPPINGS, step_rows))
