"""Shares out a pass's paged attention among programs. It runs on the device, once for all layers.

A *tile* is a few neighbouring queries of one sequence, and its first is its *leader*. A tile with
many keys, measured against the whole step's, is split, as in flash decoding. Each split takes one
of a fixed number of *parts*. So the grid follows from shapes alone, as a graph needs, and yet one
long sequence fills the GPU, whether it is alone or among short ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.strides import dense_rows
from tgi_eagle.core.step import Step

MAX_TILE_ROWS = 16
MAX_SPLITS = 64
NO_WINDOW = 2**30
_MIN_SPLIT_KEYS = 128
_PARTS_PER_MULTIPROCESSOR = 4


class Plan(NamedTuple):
    """All int32."""

    rows: Tensor  # [queries], each one's row of the step
    leaders: Tensor  # [queries]
    key_starts: Tensor  # [queries], at a leader: the prefix that any query of its tile sees
    key_stops: Tensor
    splits: Tensor  # [queries], of its tile
    first_parts: Tensor  # [queries], of its tile, if that is split
    work: Tensor  # [parts + queries], the leader that a program serves, or -1

    @property
    def parts(self) -> int:
        return len(self.work) - len(self.rows)


@triton.jit
def _rows_of(query, wanted, query_rows, listed):
    """A query that is not listed is the row of its own number."""
    row = tl.load(query_rows + query, mask=wanted & (query < listed), other=query.to(tl.int64))
    return row.to(tl.int32)


@triton.jit(
    do_not_specialize=[
        *Plan._fields,
        *["query_rows", "owners", "positions", "prefix_ends", "listed", "count", "parts"],
        *["tile_rows", "prefix_start", "window"],
    ]
)
def plan_tiles(
    rows,
    leaders,
    key_starts,
    key_stops,
    splits,
    first_parts,
    work,
    query_rows,  # [listed]
    owners,
    positions,
    prefix_ends,
    listed,  # 0 or `count`
    count,
    parts,
    tile_rows,
    prefix_start,
    window,
    MAX_TILE_ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    lane, member = tl.arange(0, BLOCK), tl.arange(0, MAX_TILE_ROWS)[None, :]
    sequence_start, all_keys = 0, tl.full([], 0, tl.int64)
    for block in range(0, count, BLOCK):
        query = block + lane
        valid = query < count
        row = _rows_of(query, valid, query_rows, listed)
        owner = tl.load(owners + row, mask=valid, other=-1)
        follows = valid & (query > 0)
        previous = _rows_of(query - 1, follows, query_rows, listed)
        is_first = owner != tl.load(owners + previous, mask=follows, other=-1)
        is_earlier_first = is_first[None, :] & (lane[None, :] <= lane[:, None])
        first = tl.max(tl.where(is_earlier_first, query[None, :], sequence_start), 1)
        sequence_start = tl.max(first)
        leader = query - (query - first) % tile_rows
        is_leader = valid & (leader == query)

        # [BLOCK, MAX_TILE_ROWS]: the rows of each tile, but for those that only pad.
        seeing = is_leader[:, None] & (member < tile_rows) & (query[:, None] + member < count)
        near = _rows_of(query[:, None] + member, seeing, query_rows, listed)
        seeing &= tl.load(owners + near, mask=seeing, other=-1) == owner[:, None]
        position = tl.load(positions + near, mask=seeing, other=-1).to(tl.int32)
        stop = tl.max(tl.load(prefix_ends + near, mask=seeing, other=0).to(tl.int32), 1)
        earliest = tl.maximum(position + 1 - window, prefix_start)
        start = tl.minimum(tl.min(tl.where(position >= 0, earliest, stop[:, None]), 1), stop)
        all_keys += tl.sum((stop - start).to(tl.int64))
        tl.store(rows + query, row, mask=valid)
        tl.store(leaders + query, leader, mask=valid)
        tl.store(key_starts + query, start, mask=valid)
        tl.store(key_stops + query, stop, mask=valid)
    tl.debug_barrier()  # threads read what others stored

    # Splits are counted in whole shares, so together they never need more than `parts`.
    share = tl.maximum(all_keys // tl.maximum(parts, 1) + 1, MIN_SPLIT_KEYS)
    used = 0
    for block in range(0, count, BLOCK):
        query = block + lane
        valid = query < count
        leader = tl.load(leaders + query, mask=valid, other=-1)
        keys = tl.load(key_stops + leader, mask=valid, other=0)
        keys -= tl.load(key_starts + leader, mask=valid, other=0)
        pieces = tl.minimum(tl.maximum(keys // share, 1), MAX_SPLITS).to(tl.int32)
        taken = tl.where((leader == query) & (pieces > 1), pieces, 0)
        first_part = used + tl.cumsum(taken, 0) - pieces
        used += tl.sum(taken)
        tl.store(splits + query, pieces, mask=valid)
        tl.store(first_parts + query, first_part, mask=valid)
        is_whole = (leader == query) & (pieces == 1)
        tl.store(work + parts + query, tl.where(is_whole, query, -1), mask=valid)
        for split in range(tl.max(taken)):
            tl.store(work + first_part + split, query, mask=split < taken)
    for block in range(used, parts, BLOCK):
        tl.store(work + block + lane, -1, mask=block + lane < parts)


def count_parts(queries: int, kv_heads: int, window: int | None, multiprocessors: int) -> int:
    """For each KV head. With none, nothing is split and nothing needs merging."""
    # Rounded up, since a tile's keys span a little more than one window.
    most_splits = min(triton.cdiv((window or NO_WINDOW) + 1, _MIN_SPLIT_KEYS), MAX_SPLITS)
    parts = min(_PARTS_PER_MULTIPROCESSOR * multiprocessors // kv_heads, queries * most_splits)
    return int(parts) if min(parts, most_splits) > 1 else 0


def make_plan(
    step: Step, query_rows: Tensor | None, tile_rows: int, window: int | None, parts: int
) -> Plan:
    count = len(step.owners if query_rows is None else query_rows)
    sizes = [count] * (len(Plan._fields) - 1) + [parts + count]
    plan = Plan(*step.owners.new_empty(sum(sizes), dtype=torch.int32).split(sizes))
    plan_tiles[(1,)](
        **plan._asdict(),
        # Not None, which would make it a second kernel to compile.
        query_rows=dense_rows(step.owners if query_rows is None else query_rows),
        owners=dense_rows(step.owners),
        positions=dense_rows(step.logical_positions),
        prefix_ends=dense_rows(step.prefix_ends),
        listed=0 if query_rows is None else count,
        count=count,
        parts=parts,
        tile_rows=tile_rows,
        prefix_start=step.prefix_start,
        window=window or NO_WINDOW,
        MAX_TILE_ROWS=MAX_TILE_ROWS,
        MAX_SPLITS=MAX_SPLITS,
        MIN_SPLIT_KEYS=_MIN_SPLIT_KEYS,
        BLOCK=64,
        num_warps=8,
    )
    return plan
