"""Writes some outputs of a scaled weight as floats: for cuBLAS, or as tied embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.scaled_tiles import TILE_OUTPUTS, TiledWeight
from tgi_eagle.backends.cuda.kernels.unpacking import load_tile, unpack

_STEPS_AT_ONCE = 16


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


@triton.jit(do_not_specialize=["ids"])
def dequantize_chosen(
    words,
    scales,
    zeros,
    ids,  # [count]
    out,  # [count, inputs]
    outputs,
    inputs,
    steps,
    group_steps,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    output = tl.minimum(tl.maximum(tl.load(ids + row).to(tl.int64), 0), outputs - 1)
    block, member = output // BLOCK_N, output % BLOCK_N
    wanted = tl.program_id(1) * BLOCK_S + tl.arange(0, BLOCK_S)
    step = tl.minimum(wanted, steps - 1)
    line = (block * steps + step) * BLOCK_N + member
    group = (block * tl.cdiv(steps, group_steps) + step // group_steps) * BLOCK_N + member
    own_words = words + line[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    own_zeros = None if zeros is None else zeros + group
    values = unpack(own_words, own_zeros, out.dtype.element_ty, FORMAT, STEP).to(tl.float32)
    values *= tl.load(scales + group).to(tl.float32)[:, None]
    column = wanted[:, None] * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + row * inputs + column, values, mask=column < inputs)


def look_up(weight: TiledWeight, ids: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    """The first `inputs` columns of the outputs `ids` `[count]`."""
    _, steps, _, words = weight.words.shape
    out = ids.new_empty(len(ids), inputs, dtype=dtype)
    if len(ids):
        dequantize_chosen[len(ids), triton.cdiv(steps, _STEPS_AT_ONCE)](
            words=weight.words,
            scales=weight.scales,
            zeros=weight.zeros,
            ids=ids.contiguous(),
            out=out,
            outputs=weight.outputs,
            inputs=inputs,
            steps=steps,
            group_steps=weight.group_steps,
            FORMAT=weight.format,
            STEP=weight.step,
            WORDS=words,
            BLOCK_N=TILE_OUTPUTS,
            BLOCK_S=_STEPS_AT_ONCE,
            num_warps=4,
        )
    return out
