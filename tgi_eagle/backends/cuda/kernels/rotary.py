"""What precedes attention, in one launch: the norms of queries and keys, RoPE, the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec, Rotation
from tgi_eagle.backends.cuda.kernels.fp8 import narrow, storage_of
from tgi_eagle.backends.cuda.kernels.strides import dense_rows
from tgi_eagle.core.kv_cache import KVCache

_TILE = 2048  # pairs of channels in one program


@triton.jit
def _normed(low, high, chosen, weight, eps, channel, HALF: tl.constexpr):
    """The RMS norm of the `chosen` heads."""
    squares = tl.sum(low * low + high * high, 1, keep_dims=True)
    factor = tl.rsqrt(squares / (2 * HALF) + eps)
    low_weight = tl.load(weight + channel, mask=channel < HALF, other=0.0)
    high_weight = tl.load(weight + HALF + channel, mask=channel < HALF, other=0.0)
    return (
        tl.where(chosen, low * factor * low_weight, low),
        tl.where(chosen, high * factor * high_weight, high),
    )


@triton.jit(do_not_specialize=["slots", "count", "cache_slots"])
def rotate_heads(
    qkv,  # [count, HEADS + 2 * KV_HEADS, 2 * HALF]
    cos,  # [count, HALF]
    sin,
    slots,  # [count]
    entries,  # [key or value, KV_HEADS, cache_slots, 2 * HALF]
    query_weight,  # [2 * HALF], or None
    query_eps,
    key_weight,
    key_eps,
    key_scale,
    value_scale,
    count,
    cache_slots,
    ROW_STRIDE: tl.constexpr,
    COS_STRIDE: tl.constexpr,
    SIN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    STORAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    lane = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]  # one head of one row
    row, head = (lane // (HEADS + 2 * KV_HEADS)).to(tl.int64), lane % (HEADS + 2 * KV_HEADS)
    channel = tl.arange(0, BLOCK_N)[None, :]
    inside = (row < count) & (channel < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    own = qkv + row * ROW_STRIDE + head * (2 * HALF) + channel
    low = tl.load(own, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(own + HALF, mask=inside, other=0.0).to(tl.float32)
    if query_weight is not None:
        low, high = _normed(low, high, is_query, query_weight, query_eps, channel, HALF)
    if key_weight is not None:
        low, high = _normed(low, high, ~is_query & ~is_value, key_weight, key_eps, channel, HALF)

    turns = inside & ~is_value
    cosine = tl.load(cos + row * COS_STRIDE + channel, mask=turns, other=1.0)
    sine = tl.load(sin + row * SIN_STRIDE + channel, mask=turns, other=0.0)
    low, high = low * cosine - high * sine, high * cosine + low * sine
    tl.store(own, low, mask=turns)
    tl.store(own + HALF, high, mask=turns)

    slot = tl.load(slots + row, mask=row < count, other=0)
    entry = entries + ((head - HEADS).to(tl.int64) * cache_slots + slot) * (2 * HALF) + channel
    if STORAGE != "plain":
        scale = tl.where(is_value, value_scale, key_scale)
        low, high = narrow(low / scale, STORAGE), narrow(high / scale, STORAGE)
    tl.store(entry, low, mask=inside & ~is_query)
    tl.store(entry + HALF, high, mask=inside & ~is_query)


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, slots: Tensor, cache: KVCache, layer: int, spec: AttentionSpec
) -> Tensor:
    """Returns `[rows, heads + 2 * kv_heads, head_dim]`, in the memory of `qkv` if it can."""
    qkv, cos, sin = dense_rows(qkv), dense_rows(rotation.cos), dense_rows(rotation.sin)
    heads = spec.heads + 2 * spec.kv_heads
    query_weight, query_eps, query_bias = spec.query_norm or (None, None, None)
    key_weight, key_eps, key_bias = spec.key_norm or (None, None, None)
    assert query_bias is None and key_bias is None, "heads have RMS norms only"
    entries, (key_scale, value_scale) = cache.entries[layer], cache.scales[layer]
    block_n = triton.next_power_of_2(spec.head_dim // 2)
    block_m = _TILE // block_n
    if len(qkv):
        rotate_heads[(triton.cdiv(len(qkv) * heads, block_m),)](
            qkv=qkv,
            cos=cos,
            sin=sin,
            slots=dense_rows(slots),
            entries=entries,
            query_weight=query_weight,
            query_eps=query_eps,
            key_weight=key_weight,
            key_eps=key_eps,
            key_scale=float(key_scale),
            value_scale=float(value_scale),
            count=len(qkv),
            cache_slots=entries.shape[2],
            ROW_STRIDE=qkv.stride(0),
            COS_STRIDE=cos.stride(0),
            SIN_STRIDE=sin.stride(0),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HALF=spec.head_dim // 2,
            STORAGE=storage_of(cache.dtype),
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            num_warps=8,
        )
    return qkv.view(len(qkv), heads, spec.head_dim)
