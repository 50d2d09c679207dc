"""The description of one forward pass: a flat list of rows from many sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.tree import Tree

# Time, height and width. They are equal everywhere but in the images of an M-RoPE model.
RotaryPosition = tuple[int, int, int]
RotaryLayout = Callable[[int], RotaryPosition]


class Chain(NamedTuple):
    """Consecutive rows that each see just what precedes them or, in an image span, each other."""

    owner: int
    first_row: int
    rows: int
    start: int  # the first one's logical position
    bidirectional: bool = False


@dataclass(frozen=True)
class Step:
    """Tokens, positions, KV cache slots, and what each row may see. All tensors are int64.

    A row sees its sequence's entries at the logical positions from `prefix_start` up to its
    `prefix_end`, through the page table. If its own position lies beyond, the positions from there
    to its own are its branch of a tree, and `branch_slots` says where they are. A layer with a
    window hides the keys at or before `logical_position - window`.
    """

    tokens: Tensor  # [rows]
    rotary_positions: Tensor  # [3, rows]
    logical_positions: Tensor  # [rows]
    slots: Tensor  # [rows], where the row's key and value are written
    owners: Tensor  # [rows], the row's sequence in `page_table`
    prefix_ends: Tensor  # [rows]
    branch_slots: Tensor  # [rows, deepest branch], padded
    page_table: Tensor  # [sequences, most pages], padded
    adapters: Tensor  # [sequences], 0 for none
    page_size: int
    prefix_start: int
    chains: tuple[Chain, ...]  # repeats the tensors on the host, so that a GPU need not be read

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def uploaded(self, upload: Callable[[Tensor], Tensor]) -> "Step":
        tensors: dict[str, Any] = {name: upload(each) for name, each in self.tensors.items()}
        return replace(self, **tensors)


class _Row(NamedTuple):
    token: int
    logical_position: int
    slot: int
    owner: int
    prefix_end: int


class StepBuilder:
    """Collects rows, one sequence after another."""

    def __init__(self, prefix_start: int = 0) -> None:
        self._prefix_start = prefix_start
        self._rows: list[tuple[int, ...]] = []  # with the fields of `_Row`
        self._rotary_positions: list[RotaryPosition] = []
        self._branches: list[list[int]] = []
        self._tables: list[PageTable] = []
        self._adapters: list[int] = []
        self._chains: list[Chain] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add_chain(
        self,
        table: PageTable,
        rotary: RotaryLayout,
        start: int,
        tokens: list[int],
        bidirectional: Iterable[range] = (),
        adapter: int = 0,
    ) -> None:
        """Adds consecutive tokens. Rows in a `bidirectional` span see the whole of it."""
        owner, positions = self._owner(table, adapter), range(start, start + len(tokens))
        prefix_ends: Iterable[int] = range(start + 1, positions.stop + 1)
        whole = Chain(owner, len(self), len(tokens), start)
        if span_ends := {position: span.stop for span in bidirectional for position in span}:
            prefix_ends = [span_ends.get(position, position + 1) for position in positions]
            # Rows that see beyond the chunk are no chain.
            if prefix_ends[-1] == positions.stop:
                self._chains += _split_at_spans(whole, span_ends)
        else:
            self._chains.append(whole)
        # Whole columns at a time, since a chunk may have thousands of rows.
        self._rows += zip(tokens, positions, map(table.slot, positions), repeat(owner), prefix_ends)
        self._rotary_positions += map(rotary, positions)
        self._branches += [[]] * len(tokens)

    def add_nodes(
        self,
        table: PageTable,
        rotary: RotaryLayout,
        root_position: int,
        tree: Tree,
        first: int,
        adapter: int = 0,
    ) -> None:
        """Adds a tree's nodes from `first` on. Node i is stored i entries after the root."""
        owner = self._owner(table, adapter)
        for node in range(first, len(tree)):
            position = root_position + tree.depth(node)
            slot = table.slot(root_position + node)
            self._rows.append(_Row(tree.tokens[node], position, slot, owner, root_position + 1))
            self._rotary_positions.append(rotary(position))
            self._branches.append([table.slot(root_position + i) for i in tree.paths[node]])

    def build(self, upload: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Step:
        tokens, logical_positions, slots, owners, prefix_ends = upload(_columns(self._rows))
        return Step(
            tokens=tokens,
            rotary_positions=upload(_columns(self._rotary_positions)),
            logical_positions=logical_positions,
            slots=slots,
            owners=owners,
            prefix_ends=prefix_ends,
            branch_slots=upload(_padded(self._branches)),
            page_table=upload(_padded([table.pages for table in self._tables])),
            adapters=upload(torch.from_numpy(np.array(self._adapters, np.int64))),
            page_size=self._tables[0].page_size,
            prefix_start=self._prefix_start,
            chains=tuple(self._chains),
        )

    def _owner(self, table: PageTable, adapter: int) -> int:
        if not self._tables or self._tables[-1] is not table:
            self._tables.append(table)
            self._adapters.append(adapter)
        return len(self._tables) - 1


def _split_at_spans(whole: Chain, span_ends: dict[int, int]) -> Iterator[Chain]:
    for span_end, run in groupby(range(whole.start, whole.start + whole.rows), span_ends.get):
        start, *rest = run
        first_row = whole.first_row + start - whole.start
        yield Chain(whole.owner, first_row, 1 + len(rest), start, span_end is not None)


def page_lists(tables: Sequence[PageTable], count: int) -> tuple[NDArray[np.int64], ...]:
    """Where each table begins, padded to `[count]`, and all their pages end to end."""
    starts = np.zeros(count, np.int64)
    pages: list[int] = []
    for index, table in enumerate(tables):
        starts[index] = len(pages)
        pages += table.pages
    return starts, np.array(pages, np.int64)


def _columns(rows: Iterable[tuple[int, ...]]) -> Tensor:
    return torch.from_numpy(np.array(list(zip(*rows, strict=True)), np.int64))


def _padded(lists: list[list[int]]) -> Tensor:
    width = max(map(len, lists))
    return torch.from_numpy(
        np.array([numbers + [0] * (width - len(numbers)) for numbers in lists], np.int64)
    )
