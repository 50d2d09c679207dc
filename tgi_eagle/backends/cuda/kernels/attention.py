"""Paged attention under the visibility rule of core/step.py.

One program serves a tile of queries with all the query heads of one KV head, so they share each
load of the prefix. The softmax is online, as in flash attention.
"""

import triton
import triton.language as tl

from tgi_eagle.backends.cuda.kernels.attention_plan import Plan
from tgi_eagle.backends.cuda.kernels.fp8 import widen


@triton.jit
def _add_keys(
    query,  # [BLOCK_M, BLOCK_D]
    m_i,  # [BLOCK_M], the largest score so far
    l_i,  # [BLOCK_M], the sum of the weights so far
    acc,  # [BLOCK_M, BLOCK_D]
    keys,
    values,
    slot,  # [BLOCK_N]
    wanted,  # [BLOCK_N]; the others are not read
    visible,  # [BLOCK_M, BLOCK_N]
    key_scale,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STORAGE: tl.constexpr,
):
    channel = tl.arange(0, BLOCK_D)[None, :]
    entry = slot.to(tl.int64)[:, None] * HEAD_DIM + channel
    inside = wanted[:, None] & (channel < HEAD_DIM)
    key = tl.load(keys + entry, mask=inside, other=0)
    value = tl.load(values + entry, mask=inside, other=0)
    if STORAGE != "plain":
        key, value = widen(key, STORAGE).to(query.dtype), widen(value, STORAGE).to(query.dtype)
    scores = tl.where(visible, tl.dot(query, tl.trans(key)) * key_scale, float("-inf"))
    m_ij = tl.maximum(m_i, tl.max(scores, 1))
    weights, alpha = tl.exp2(scores - m_ij[:, None]), tl.exp2(m_i - m_ij)
    acc = tl.dot(weights.to(query.dtype), value, acc * alpha[:, None])
    return m_ij, l_i * alpha + tl.sum(weights, 1), acc


@triton.jit(
    do_not_specialize=[
        *Plan._fields,
        *["owners", "positions", "prefix_ends", "branch_slots", "page_table", "count", "parts"],
        *["branch_stride", "table_stride", "cache_slots", "prefix_start", "window"],
    ]
)
def attend(
    queries,  # [the step's rows, KV_HEADS * GROUP, HEAD_DIM]
    entries,  # [key or value, KV_HEADS, cache_slots, HEAD_DIM]
    out,  # [count, KV_HEADS * GROUP, HEAD_DIM]
    partials,  # [parts, KV_HEADS, BLOCK_M, HEAD_DIM], float32
    log_sums,  # [parts, KV_HEADS, BLOCK_M], of the weights, to base 2
    rows,
    leaders,
    key_starts,
    key_stops,
    splits,
    first_parts,
    work,
    owners,
    positions,
    prefix_ends,
    branch_slots,
    page_table,
    count,
    parts,
    branch_stride,
    table_stride,
    cache_slots,
    prefix_start,
    window,
    key_scale,
    value_scale,
    ROW_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    STORAGE: tl.constexpr,
    MAX_TILE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    program = tl.program_id(0)
    item = program // KV_HEADS
    leader = tl.load(work + item)
    if leader < 0:
        return
    kv_head = program % KV_HEADS
    keys = entries + kv_head.to(tl.int64) * cache_slots * HEAD_DIM
    values = entries + (KV_HEADS + kv_head).to(tl.int64) * cache_slots * HEAD_DIM

    lane, channel = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    own, head = leader + lane // GROUP, kv_head * GROUP + lane % GROUP
    live = tl.load(leaders + own, mask=own < count, other=-1) == leader
    row = tl.load(rows + own, mask=own < count, other=0)
    inside = live[:, None] & (channel < HEAD_DIM)
    query_at = row.to(tl.int64) * ROW_STRIDE + head * HEAD_DIM
    query = tl.load(queries + query_at[:, None] + channel, mask=inside, other=0.0)
    position = tl.load(positions + row, mask=live, other=-1).to(tl.int32)
    prefix_end = tl.load(prefix_ends + row, mask=live, other=0).to(tl.int32)
    earliest = tl.maximum(position + 1 - window, prefix_start)

    low, high = tl.load(key_starts + leader), tl.load(key_stops + leader)
    pieces = tl.load(splits + leader)
    split = tl.where(item < parts, item - tl.load(first_parts + leader), 0)
    blocks = (high - low + BLOCK_N - 1) // BLOCK_N
    start = low + blocks * split // pieces * BLOCK_N
    stop = tl.minimum(low + blocks * (split + 1) // pieces * BLOCK_N, high)
    pages = page_table + tl.load(owners + tl.load(rows + leader)) * table_stride
    column = tl.arange(0, BLOCK_N)
    m_i = tl.full([BLOCK_M], -1e30, tl.float32)
    l_i = tl.full([BLOCK_M], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)
    for block in range(start, stop, BLOCK_N):
        index = block + column
        page = tl.load(pages + index // PAGE, mask=index < stop, other=0).to(tl.int32)
        visible = (index[None, :] >= earliest[:, None]) & (index[None, :] < prefix_end[:, None])
        m_i, l_i, acc = _add_keys(
            query, m_i, l_i, acc, keys, values, page * PAGE + index % PAGE, index < stop, visible,
            key_scale, HEAD_DIM, BLOCK_D, STORAGE,
        )  # fmt: skip

    # Below the root, every query has keys of its own. A column is one level of one query's branch.
    deepest = tl.where(split == 0, tl.max(position + 1 - prefix_end), 0)
    if deepest > 0:
        node = leader + column % MAX_TILE_ROWS
        in_tile = tl.load(leaders + node, mask=node < count, other=-1) == leader
        node_row = tl.load(rows + node, mask=node < count, other=0)
        branch_start = tl.load(prefix_ends + node_row).to(tl.int32)
        node_position = tl.load(positions + node_row, mask=in_tile, other=-1).to(tl.int32)
        depth = node_position + 1 - branch_start
        hidden = tl.maximum(depth - window, prefix_start - branch_start)
        branch = branch_slots + node_row * branch_stride
        for top in range(0, deepest, BLOCK_N // MAX_TILE_ROWS):
            level = top + column // MAX_TILE_ROWS
            on_branch = (level >= hidden) & (level < depth)
            slot = tl.load(branch + level, mask=on_branch, other=0).to(tl.int32)
            is_own = on_branch[None, :] & (node[None, :] == own[:, None])
            m_i, l_i, acc = _add_keys(
                query, m_i, l_i, acc, keys, values, slot, on_branch, is_own,
                key_scale, HEAD_DIM, BLOCK_D, STORAGE,
            )  # fmt: skip

    # A query that saw no key must not divide by zero. Its low m_i gives its split no weight.
    l_i = tl.where(l_i == 0, 1.0, l_i)
    acc *= (value_scale / l_i)[:, None]
    if item < parts:
        place = program * BLOCK_M + lane
        tl.store(partials + place[:, None] * HEAD_DIM + channel, acc, mask=inside)
        tl.store(log_sums + place, m_i + tl.log2(l_i), mask=live)
    else:
        out_at = (own.to(tl.int64) * (KV_HEADS * GROUP) + head) * HEAD_DIM
        tl.store(out + out_at[:, None] + channel, acc, mask=inside)
