"""A norm, a residual add and another norm, or any of them, in one pass over the rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.base import Norm
from tgi_eagle.backends.cuda.kernels.strides import dense_rows

_TILE = 4096  # elements in one program, unless a row has more


@triton.jit
def _normed(x, weight, bias, eps, column, WIDTH: tl.constexpr):
    """`x` is zero beyond `WIDTH`, and so is the result."""
    in_row = column < WIDTH
    if bias is not None:
        x = tl.where(in_row, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x *= tl.load(weight + column, mask=in_row, other=0.0)
    if bias is not None:
        x += tl.load(bias + column, mask=in_row, other=0.0)
    return x


@triton.jit(do_not_specialize=["count"])
def add_norm_rows(
    rows,  # [count, WIDTH]
    residual,  # [count, WIDTH], or None
    total,  # [count, WIDTH], written
    normed,  # [count, WIDTH], written, or None
    before_weight,  # [WIDTH], or None
    before_bias,
    before_eps,
    after_weight,
    after_bias,
    after_eps,
    count,
    ROW_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    inside = (row < count) & (column < WIDTH)
    x = tl.load(rows + row * ROW_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    if before_weight is not None:
        x = _normed(x, before_weight, before_bias, before_eps, column, WIDTH)
    if residual is not None:
        x += tl.load(residual + row * RESIDUAL_STRIDE + column, mask=inside, other=0.0)
    rounded = x.to(total.dtype.element_ty)
    tl.store(total + row * WIDTH + column, rounded, mask=inside)
    if normed is not None:
        # Of the sum as it is stored, so that fusing changes no result.
        x = _normed(rounded.to(tl.float32), after_weight, after_bias, after_eps, column, WIDTH)
        tl.store(normed + row * WIDTH + column, x, mask=inside)


def norm(rows: Tensor, norm: Norm, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`residual + norm(rows)`."""
    total = rows.new_empty(rows.shape, dtype=dtype)
    _launch(rows, residual, norm, None, total, None)
    return total


def add_norm(
    rows: Tensor, residual: Tensor, before: Norm | None, after: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`residual + before(rows)`, and `after` of that."""
    total = rows.new_empty(rows.shape, dtype=dtype)
    normed = torch.empty_like(total)
    _launch(rows, residual, before, after, total, normed)
    return total, normed


def _launch(
    rows: Tensor,
    residual: Tensor | None,
    before: Norm | None,
    after: Norm | None,
    total: Tensor,
    normed: Tensor | None,
) -> None:
    if not rows.numel():
        return
    rows = _matrix(rows)
    residual = None if residual is None else _matrix(residual)
    count, width = rows.shape
    block_n = triton.next_power_of_2(width)
    block_m = max(1, _TILE // block_n)
    before_weight, before_eps, before_bias = before or (None, None, None)
    after_weight, after_eps, after_bias = after or (None, None, None)
    add_norm_rows[(triton.cdiv(count, block_m),)](
        rows=rows,
        residual=residual,
        total=total,
        normed=normed,
        before_weight=before_weight,
        before_bias=before_bias,
        before_eps=before_eps,
        after_weight=after_weight,
        after_bias=after_bias,
        after_eps=after_eps,
        count=count,
        ROW_STRIDE=rows.stride(0),
        RESIDUAL_STRIDE=0 if residual is None else residual.stride(0),
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=8 if block_n <= _TILE else 16,
    )


def _matrix(rows: Tensor) -> Tensor:
    return dense_rows(rows if rows.ndim == 2 else rows.reshape(-1, rows.shape[-1]))
