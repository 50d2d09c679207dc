"""Paged attention for decoding, trees and short chunks: its block sizes and its launches."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.backends.cuda.kernels.attention import attend
from tgi_eagle.backends.cuda.kernels.attention_merge import merge
from tgi_eagle.backends.cuda.kernels.attention_plan import (
    MAX_TILE_ROWS,
    NO_WINDOW,
    Plan,
    count_parts,
    make_plan,
)
from tgi_eagle.backends.cuda.kernels.fp8 import storage_of
from tgi_eagle.backends.cuda.kernels.strides import dense_rows
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

_LOG2_E = math.log2(math.e)


class _Blocks(NamedTuple):
    lanes: int  # query heads in one program, over all its rows
    keys: int  # in one load
    channels: int
    warps: int
    stages: int


def _blocks(spec: AttentionSpec, stored: torch.dtype) -> _Blocks:
    """The largest that spill no register, and fit in any GPU's shared memory."""
    group = triton.next_power_of_2(spec.heads // spec.kv_heads)
    channels = max(16, triton.next_power_of_2(spec.head_dim))
    lanes = max(group, min(group * MAX_TILE_ROWS, 64 if channels <= 128 else 32))
    if lanes * channels > 8192:
        return _Blocks(lanes, keys=16, channels=channels, warps=8, stages=3)
    warps = 8 if channels > 128 and stored.itemsize == 1 else 4  # widening takes registers
    # A key's address comes from the page table, so it takes five stages to load two blocks ahead.
    return _Blocks(lanes, keys=32, channels=channels, warps=warps, stages=5)


class PagedAttention:
    """Serves `query_rows` of a step, or all its rows, in any layer."""

    def __init__(
        self, step: Step, cache: KVCache, query_rows: Tensor | None, multiprocessors: int
    ) -> None:
        self._step, self._cache, self._query_rows = step, cache, query_rows
        self._multiprocessors = multiprocessors
        self._count = len(step.owners if query_rows is None else query_rows)
        self._plans: dict[tuple[int, int | None, int], Plan] = {}

    def __call__(self, heads: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """From `[rows, heads + 2 * kv_heads, head_dim]` to `[queries, heads, head_dim]`."""
        out = heads.new_empty(self._count, spec.heads, spec.head_dim)
        if not self._count:
            return out
        step, cache, blocks = self._step, self._cache, _blocks(spec, self._cache.dtype)
        plan = self._plan(spec, blocks)
        log_sums = out.new_empty(plan.parts, spec.kv_heads, blocks.lanes, dtype=torch.float32)
        partials = log_sums.new_empty(*log_sums.shape, spec.head_dim)
        entries, (key_scale, value_scale) = cache.entries[layer], cache.scales[layer]
        branch_slots, page_table = dense_rows(step.branch_slots), dense_rows(step.page_table)
        attend[(len(plan.work) * spec.kv_heads,)](
            queries=heads,
            entries=entries,
            out=out,
            partials=partials,
            log_sums=log_sums,
            **plan._asdict(),
            owners=dense_rows(step.owners),
            positions=dense_rows(step.logical_positions),
            prefix_ends=dense_rows(step.prefix_ends),
            branch_slots=branch_slots,
            page_table=page_table,
            count=self._count,
            parts=plan.parts,
            branch_stride=branch_slots.stride(0),
            table_stride=page_table.stride(0),
            cache_slots=entries.shape[2],
            prefix_start=step.prefix_start,
            window=spec.window or NO_WINDOW,
            key_scale=spec.scale * key_scale * _LOG2_E,
            value_scale=float(value_scale),
            ROW_STRIDE=heads.stride(0),
            KV_HEADS=spec.kv_heads,
            GROUP=spec.heads // spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            PAGE=step.page_size,
            STORAGE=storage_of(cache.dtype),
            MAX_TILE_ROWS=MAX_TILE_ROWS,
            BLOCK_M=blocks.lanes,
            BLOCK_N=blocks.keys,
            BLOCK_D=blocks.channels,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
        )
        if plan.parts:
            merge(partials, log_sums, plan, out)
        return out

    def _plan(self, spec: AttentionSpec, blocks: _Blocks) -> Plan:
        tile_rows = min(blocks.lanes // (spec.heads // spec.kv_heads), MAX_TILE_ROWS)
        parts = count_parts(self._count, spec.kv_heads, spec.window, self._multiprocessors)
        key = (tile_rows, spec.window, parts)
        if key not in self._plans:
            self._plans[key] = make_plan(self._step, self._query_rows, *key)
        return self._plans[key]
