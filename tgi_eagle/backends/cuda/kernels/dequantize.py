"""Writes some outputs of a scaled weight as a matrix of floats, for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.scaled_tiles import TILE_OUTPUTS, TiledWeight
from tgi_eagle.backends.cuda.kernels.unpacking import load_tile


@triton.jit(do_not_specialize=["first_block", "group_steps"])
def dequantize_tiles(
    words,
    scales,
    zeros,
    out,  # [blocks * BLOCK_N, steps * STEP]
    first_block,
    group_steps,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    step, steps, block = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    values, scale = load_tile(
        words, scales, zeros, first_block + block, step, steps, group_steps,
        out.dtype.element_ty, FORMAT, STEP, BLOCK_N,
    )  # fmt: skip
    output = block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    place = (output * steps + step) * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + place, values.to(tl.float32) * scale[:, None])


def dequantize(weight: TiledWeight, start: int, stop: int, scratch: Tensor) -> Tensor:
    """`[stop - start, columns]`, in `scratch`. `start` begins a block, and whole blocks fit."""
    blocks = triton.cdiv(stop - start, TILE_OUTPUTS)
    dequantize_tiles[weight.columns // weight.step, blocks](
        words=weight.words,
        scales=weight.scales,
        zeros=weight.zeros,
        out=scratch,
        first_block=start // TILE_OUTPUTS,
        group_steps=weight.group_steps,
        FORMAT=weight.format,
        STEP=weight.step,
        BLOCK_N=TILE_OUTPUTS,
        num_warps=8,
    )
    return scratch[: stop - start]
