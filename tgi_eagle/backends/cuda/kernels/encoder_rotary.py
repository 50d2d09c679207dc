"""RoPE for a vision tower: its queries and keys in one launch, in place."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.base import Rotation

_BLOCK = 2048  # pairs of channels


@triton.jit(do_not_specialize=["rows"])  # or a new size of picture might wait for the compiler
def rotate_patches(
    qkv, cos, sin, rows, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr
):
    # Pairs are numbered through rows and heads, since half a head (40) is no power of two.
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = pair % HALF
    head = pair // HALF % (2 * HEADS)  # the keys' heads follow the queries'
    row = pair // (2 * HEADS * HALF)
    mask = row < rows
    row_cos = tl.load(cos + row * HALF + channel, mask=mask)
    row_sin = tl.load(sin + row * HALF + channel, mask=mask)
    lows = qkv + (row.to(tl.int64) * 3 * HEADS + head) * 2 * HALF + channel
    low = tl.load(lows, mask=mask).to(tl.float32)
    high = tl.load(lows + HALF, mask=mask).to(tl.float32)
    tl.store(lows, low * row_cos - high * row_sin, mask=mask)
    tl.store(lows + HALF, high * row_cos + low * row_sin, mask=mask)


def rotate_queries_and_keys(qkv: Tensor, rotation: Rotation) -> None:
    """`qkv` is `[rows, 3, heads, head_dim]`."""
    rows, _, heads, head_dim = qkv.shape
    assert qkv.is_contiguous()
    assert all(part.shape == (rows, head_dim // 2) and part.is_contiguous() for part in rotation)
    grid = (triton.cdiv(rows * heads * head_dim, _BLOCK),)
    rotate_patches[grid](qkv, *rotation, rows, HEADS=heads, HALF=head_dim // 2, BLOCK=_BLOCK)
