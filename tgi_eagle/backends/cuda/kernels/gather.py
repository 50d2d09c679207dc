"""Copies keys and values out of their pages, since flash attention needs pages of 256 tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.fp8 import storage_of, widen
from tgi_eagle.backends.cuda.kernels.strides import dense_rows
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

_TILE = 8192  # elements in one program


@triton.jit(
    do_not_specialize=[
        "page_table",
        "owners",
        "starts",
        "cu_seqlens",
        "table_stride",
        "cache_slots",
    ]
)
def gather_entries(
    entries,  # [key or value, KV_HEADS, cache_slots, HEAD_DIM]
    out,  # [keys, key or value, KV_HEADS, HEAD_DIM]
    page_table,
    owners,  # [sequences]
    starts,  # [sequences]
    cu_seqlens,  # [sequences + 1]
    key_scale,
    value_scale,
    table_stride,
    cache_slots,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    STORAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    head, sequence = tl.program_id(1), tl.program_id(2)
    first = tl.load(cu_seqlens + sequence)
    length = tl.load(cu_seqlens + sequence + 1) - first
    if tl.program_id(0) * BLOCK_N < length:
        key = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        channel = tl.arange(0, BLOCK_D)[None, :]
        inside = (key < length) & (channel < HEAD_DIM)
        position = tl.load(starts + sequence) + key
        pages = page_table + tl.load(owners + sequence) * table_stride
        page = tl.load(pages + position // PAGE, mask=key < length, other=0)
        slot = head.to(tl.int64) * cache_slots + page * PAGE + position % PAGE
        x = tl.load(entries + slot * HEAD_DIM + channel, mask=inside, other=0)
        if STORAGE != "plain":
            x = widen(x, STORAGE).to(tl.float32) * tl.where(head < KV_HEADS, key_scale, value_scale)
        place = (first + key).to(tl.int64) * (2 * KV_HEADS) + head
        tl.store(out + place * HEAD_DIM + channel, x, mask=inside)


def gather(
    step: Step,
    cache: KVCache,
    layer: int,
    owners: Tensor,  # [sequences]
    starts: Tensor,  # [sequences], the logical position of each one's first key
    cu_seqlens: Tensor,  # [sequences + 1]
    lengths: list[int],  # the same, on the host
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Keys and values `[keys, kv_heads, head_dim]`, one sequence after another."""
    entries, (key_scale, value_scale) = cache.entries[layer], cache.scales[layer]
    _, kv_heads, cache_slots, head_dim = entries.shape
    out = entries.new_empty(sum(lengths), 2, kv_heads, head_dim, dtype=dtype)
    page_table, block_d = dense_rows(step.page_table), triton.next_power_of_2(head_dim)
    block_n = _TILE // block_d
    gather_entries[triton.cdiv(max(lengths), block_n), 2 * kv_heads, len(lengths)](
        entries=entries,
        out=out,
        page_table=page_table,
        owners=owners,
        starts=starts,
        cu_seqlens=cu_seqlens,
        key_scale=float(key_scale),
        value_scale=float(value_scale),
        table_stride=page_table.stride(0),
        cache_slots=cache_slots,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAGE=step.page_size,
        STORAGE=storage_of(cache.dtype),
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        num_warps=8,
    )
    return out[:, 0], out[:, 1]
