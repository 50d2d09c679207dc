"""Joins the splits of paged attention, each in proportion to the sum of its weights."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.attention_plan import MAX_SPLITS, Plan

_BLOCK_SPLITS = 16
_TILE = 8192  # elements in one load


@triton.jit(do_not_specialize=["leaders", "splits", "first_parts", "count"])
def merge_splits(
    partials,  # [parts, KV_HEADS, TILE_LANES, HEAD_DIM]
    log_sums,  # [parts, KV_HEADS, TILE_LANES]
    out,  # [count, KV_HEADS * GROUP, HEAD_DIM]
    leaders,
    splits,
    first_parts,
    count,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    lane = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]  # one head of one query
    query, head = lane // (KV_HEADS * GROUP), lane % (KV_HEADS * GROUP)
    pieces = tl.load(splits + query, mask=query < count, other=1)
    most = tl.max(pieces)
    if most > 1:
        is_split = pieces > 1
        pieces = tl.where(is_split, pieces, 0)
        member = query - tl.load(leaders + query, mask=is_split, other=0)
        part = tl.load(first_parts + query, mask=is_split, other=0)
        first = (part * KV_HEADS + head // GROUP) * TILE_LANES + member * GROUP + head % GROUP
        every = tl.arange(0, MAX_SPLITS)[None, :]
        logs = tl.load(
            log_sums + first + every * (KV_HEADS * TILE_LANES), mask=every < pieces, other=-1e30
        )
        largest = tl.max(logs, 1, keep_dims=True)
        total = tl.sum(tl.exp2(logs - largest), 1, keep_dims=True)

        channel = tl.arange(0, BLOCK_D)[None, :]
        acc = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)
        for block in range(0, most, BLOCK_S):
            split = block + tl.arange(0, BLOCK_S)[None, :]
            at, exists = first + split * (KV_HEADS * TILE_LANES), split < pieces
            weight = tl.exp2(tl.load(log_sums + at, mask=exists, other=-1e30) - largest)
            partial = tl.load(
                partials + at[:, :, None] * HEAD_DIM + channel[:, None, :],
                mask=exists[:, :, None] & (channel[:, None, :] < HEAD_DIM),
                other=0.0,
            )
            acc += tl.sum(weight[:, :, None] * partial, 1)
        own = out + lane.to(tl.int64) * HEAD_DIM + channel
        tl.store(own, acc / total, mask=is_split & (channel < HEAD_DIM))


def merge(partials: Tensor, log_sums: Tensor, plan: Plan, out: Tensor) -> None:
    """Fills in the queries of `out` whose tiles were split."""
    (_, kv_heads, tile_lanes, head_dim), (count, heads, _) = partials.shape, out.shape
    block_d = triton.next_power_of_2(head_dim)
    block_m = max(1, _TILE // (_BLOCK_SPLITS * block_d))
    merge_splits[(triton.cdiv(count * heads, block_m),)](
        partials=partials,
        log_sums=log_sums,
        out=out,
        leaders=plan.leaders,
        splits=plan.splits,
        first_parts=plan.first_parts,
        count=count,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        TILE_LANES=tile_lanes,
        MAX_SPLITS=MAX_SPLITS,
        BLOCK_M=block_m,
        BLOCK_S=_BLOCK_SPLITS,
        BLOCK_D=block_d,
    )
