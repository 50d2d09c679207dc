"""Paged attention under the visibility rule of core/step.py, in Triton.

One program serves a few neighbouring rows of one sequence, with all the query heads of one
KV head, so they share each load of the prefix. The softmax is online, as in flash attention, and a
long prefix is split among several programs, as in flash decoding.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

_LOG2_E = math.log2(math.e)
_BLOCK_M = 32  # query heads in one program, over all its rows
_BLOCK_N = 64  # keys in one load, for heads of up to 128 channels
_MIN_SPLIT_KEYS = 512
_MAX_SPLITS = 32
_ENOUGH_PROGRAMS = 1024
_STORAGE = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@triton.jit
def _widen(stored, STORAGE: tl.constexpr):
    """By bits, since GPUs before Ada have no instruction for e4m3."""
    if STORAGE == "e5m2":
        stored = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif STORAGE == "e4m3":
        bits = stored.to(tl.uint16)
        bits = ((bits & 0x7F) << 7) | ((bits & 0x80) << 8)
        stored = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return stored


@triton.jit(do_not_specialize=["count", "table_width", "branch_width", "prefix_start", "splits"])
def attend(
    queries,  # [count, HEADS, HEAD_DIM]
    keys,  # [kv_heads, slots, HEAD_DIM]
    values,
    out,  # [splits, count, HEADS, HEAD_DIM], float32
    log_sums,  # [splits, count, HEADS], of the weights, to base 2
    places,  # [count], each row's number among those of its sequence
    owners,
    positions,
    prefix_ends,
    branch_slots,
    page_table,
    count,
    table_width,
    branch_width,
    cache_slots,
    prefix_start,
    window,
    splits,
    key_scale,
    value_scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STORAGE: tl.constexpr,
):
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tl.load(places + first) % (BLOCK_M // GROUP) == 0:
        lane, channel = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
        row, owner = first + lane // GROUP, tl.load(owners + first)
        live = (lane < BLOCK_M // GROUP * GROUP) & (row < count)
        live = live & (tl.load(owners + row, mask=live, other=-1) == owner)
        is_channel = channel[None, :] < HEAD_DIM
        at = (row * HEADS + kv_head * GROUP + lane % GROUP).to(tl.int64)
        query_at = at[:, None] * HEAD_DIM + channel[None, :]
        query = tl.load(queries + query_at, mask=live[:, None] & is_channel, other=0.0)
        position = tl.load(positions + row, mask=live, other=-1).to(tl.int32)
        prefix_end = tl.load(prefix_ends + row, mask=live, other=0).to(tl.int32)
        earliest = tl.maximum(position + 1 - window, prefix_start)
        head_start = kv_head.to(tl.int64) * cache_slots

        high = tl.max(prefix_end)
        low = tl.min(tl.where(live, earliest, high))
        share = tl.cdiv(tl.cdiv(tl.maximum(high - low, 0), BLOCK_N), splits) * BLOCK_N
        start = low + split * share
        stop = tl.minimum(start + share, high)
        m_i = tl.full([BLOCK_M], -1e30, tl.float32)  # the largest score so far
        l_i = tl.zeros([BLOCK_M], tl.float32)  # the sum of the weights so far
        acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        while start < stop:
            index = start + tl.arange(0, BLOCK_N)
            page = tl.load(
                page_table + owner * table_width + index // PAGE, mask=index < stop, other=0
            )
            entry = (head_start + page * PAGE + index % PAGE)[:, None] * HEAD_DIM + channel[None, :]
            wanted = (index < stop)[:, None] & is_channel
            key = _widen(tl.load(keys + entry, mask=wanted, other=0), STORAGE).to(query.dtype)
            value = _widen(tl.load(values + entry, mask=wanted, other=0), STORAGE).to(query.dtype)
            visible = (index[None, :] >= earliest[:, None]) & (index[None, :] < prefix_end[:, None])
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * key_scale
            scores = tl.where(visible, scores, float("-inf"))
            m_ij = tl.maximum(m_i, tl.max(scores, 1))
            weights = tl.exp2(scores - m_ij[:, None])
            alpha = tl.exp2(m_i - m_ij)
            l_i = l_i * alpha + tl.sum(weights, 1)
            acc = acc * alpha[:, None] + tl.dot(
                weights.to(query.dtype), value, input_precision="ieee"
            )
            m_i = m_ij
            start += BLOCK_N

        # Below the root, every row has keys of its own. The first split takes them.
        deepest = tl.where(split == 0, tl.max(position + 1 - prefix_end), 0)
        level = tl.zeros_like(deepest)
        while level < deepest:
            on_branch = (prefix_end + level <= position) & (prefix_end + level >= earliest)
            slot = tl.load(branch_slots + row * branch_width + level, mask=on_branch, other=0)
            own = (head_start + slot)[:, None] * HEAD_DIM + channel[None, :]
            is_own = on_branch[:, None] & is_channel
            own_key = _widen(tl.load(keys + own, mask=is_own, other=0), STORAGE).to(tl.float32)
            own_value = _widen(tl.load(values + own, mask=is_own, other=0), STORAGE).to(tl.float32)
            score = tl.sum(query.to(tl.float32) * own_key, 1) * key_scale
            score = tl.where(on_branch, score, float("-inf"))
            own_m = tl.maximum(m_i, score)
            weight = tl.exp2(score - own_m)
            own_alpha = tl.exp2(m_i - own_m)
            l_i = l_i * own_alpha + weight
            acc = acc * own_alpha[:, None] + weight[:, None] * own_value
            m_i = own_m
            level += 1

        # A split that saw no key must not divide by zero. Its low m_i gives it no weight.
        l_i = tl.where(l_i == 0, 1.0, l_i)
        before = split.to(tl.int64) * count * HEADS
        acc = acc * (value_scale / l_i)[:, None]
        tl.store(out + before * HEAD_DIM + query_at, acc, mask=live[:, None] & is_channel)
        tl.store(log_sums + before + at, m_i + tl.log2(l_i), mask=live)


class QueryMetadata(NamedTuple):
    """The fields of a step that the kernel reads, for the rows that it serves."""

    places: Tensor
    owners: Tensor
    positions: Tensor
    prefix_ends: Tensor
    branch_slots: Tensor

    @classmethod
    def of(cls, step: Step, rows: Tensor | None) -> "QueryMetadata":
        def select(field: Tensor) -> Tensor:
            return field.contiguous() if rows is None else field[rows]

        owners = select(step.owners)
        numbers = torch.arange(len(owners), device=owners.device)
        is_first = owners != owners.roll(1)
        first_rows = torch.where(is_first, numbers, 0).cummax(0).values
        return cls(
            places=numbers - first_rows,
            owners=owners,
            positions=select(step.logical_positions),
            prefix_ends=select(step.prefix_ends),
            branch_slots=select(step.branch_slots),
        )


def constants(spec: AttentionSpec, page_size: int, stored: torch.dtype) -> dict[str, Any]:
    group, channels = spec.heads // spec.kv_heads, max(16, triton.next_power_of_2(spec.head_dim))
    return {
        "HEADS": spec.heads,
        "GROUP": group,
        "HEAD_DIM": spec.head_dim,
        "PAGE": page_size,
        "BLOCK_M": max(_BLOCK_M, triton.next_power_of_2(group)),
        "BLOCK_D": channels,
        "BLOCK_N": _BLOCK_N if channels <= 128 else max(16, _BLOCK_N // 2),
        "STORAGE": _STORAGE.get(stored, "plain"),
    }


def count_splits(step: Step, spec: AttentionSpec, rows: int) -> int:
    """From shapes alone, so that it is the same in every replay of a graph."""
    keys = min(step.page_table.shape[1] * step.page_size, spec.window or 2**30)
    programs = spec.kv_heads * max(
        len(step.page_table), rows * spec.heads // spec.kv_heads // _BLOCK_M
    )
    return max(1, min(keys // _MIN_SPLIT_KEYS, _ENOUGH_PROGRAMS // programs, _MAX_SPLITS))


def paged_attention(
    queries: Tensor,
    metadata: QueryMetadata,
    step: Step,
    cache: KVCache,
    layer: int,
    spec: AttentionSpec,
) -> Tensor:
    """`[rows, heads, head_dim]` to the same."""
    count, splits = len(queries), count_splits(step, spec, len(queries))
    out = queries.new_empty(splits, *queries.shape, dtype=torch.float32)
    log_sums = out.new_empty(splits, count, spec.heads)
    (keys, values), (key_scale, value_scale) = cache.entries[layer], cache.scales[layer]
    attend[count, spec.kv_heads, splits](
        queries=queries.contiguous(),
        keys=keys,
        values=values,
        out=out,
        log_sums=log_sums,
        places=metadata.places,
        owners=metadata.owners,
        positions=metadata.positions,
        prefix_ends=metadata.prefix_ends,
        branch_slots=metadata.branch_slots,
        page_table=step.page_table,
        count=count,
        table_width=step.page_table.shape[1],
        branch_width=metadata.branch_slots.shape[1],
        cache_slots=keys.shape[1],
        prefix_start=step.prefix_start,
        window=spec.window or 2**30,
        splits=splits,
        key_scale=spec.scale * key_scale * _LOG2_E,
        value_scale=value_scale,
        **constants(spec, step.page_size, cache.dtype),
    )
    if splits > 1:
        out = (out * (log_sums / _LOG2_E).softmax(0)[..., None]).sum(0, keepdim=True)
    return out[0].to(queries.dtype)
