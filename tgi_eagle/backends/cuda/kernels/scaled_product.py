"""A few rows times a scaled weight, which is read once and never leaves the registers as floats.

The tensor cores multiply by `code - zero`, which is exact, and the scales apply to float32 sums.
The weight is their left operand, the one that may come from registers on Hopper. A layer has too
few outputs to fill a GPU, so the columns are split too, and a second kernel adds the splits up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.scaled_tiles import TILE_OUTPUTS, TiledWeight
from tgi_eagle.backends.cuda.kernels.unpacking import load_tile


class _Launch(NamedTuple):
    warps: int
    registers: int  # a thread's, at most. Left to itself, ptxas may spill to use fewer.
    resident: int  # the programs that a multiprocessor then holds


# By the rows of a program. Each is a kernel of its own.
ROW_BLOCKS = {16: _Launch(4, 168, 3), 32: _Launch(4, 255, 2), 64: _Launch(8, 255, 1)}
_MAX_SPLITS = 16
_COLUMNS_A_ROW = 16  # the least in a split, so that its sums take less memory than its codes
_SUM_BLOCK = 512


@triton.jit(do_not_specialize=["count", "steps"])
def multiply_tiles(
    rows,  # [count, steps * STEP]
    words,
    scales,
    zeros,
    bias,  # [outputs], or None
    out,  # [count, outputs], written if there is one split
    partials,  # [splits, count, outputs], float32, written otherwise
    count,
    outputs,
    steps,
    group_steps,  # usually 1, for which Triton compiles the division away
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    # Programs that read the same tiles are neighbours, so that they meet in the L2 cache.
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    block, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    inputs = rows + row * steps * STEP + tl.arange(0, STEP)[:, None]
    acc = tl.full([BLOCK_N, BLOCK_M], 0.0, tl.float32)
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        values, scale = load_tile(
            words, scales, zeros, block, step, steps, group_steps,
            rows.dtype.element_ty, FORMAT, STEP, BLOCK_N,
        )  # fmt: skip
        x = tl.load(inputs + step * STEP, mask=row < count, other=0.0)
        acc += tl.dot(values, x) * scale[:, None]

    output = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    if bias is not None:
        offsets = tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)
        acc += tl.where(split == 0, offsets, 0.0)
    place = (split * count + row).to(tl.int64) * outputs + output
    inside = (row < count) & (output < outputs)
    if splits == 1:
        tl.store(out + place, acc, mask=inside)
    else:
        tl.store(partials + place, acc, mask=inside)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    partials,  # [splits, count, outputs]
    out,  # [count, outputs]
    splits,
    outputs,
    MAX_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    inside = (split < splits) & (output[None, :] < outputs)
    sums = tl.load(partials + (split * count + row) * outputs + output[None, :], inside, other=0.0)
    tl.store(out + row * outputs + output, tl.sum(sums, 0), mask=output < outputs)


def multiply(
    rows: Tensor, weight: TiledWeight, bias: Tensor | None, multiprocessors: int
) -> Tensor:
    """`rows` is `[count, columns]`, contiguous and not empty."""
    count, outputs = len(rows), weight.outputs
    blocks, steps, _, words = weight.words.shape
    block_m = next((size for size in ROW_BLOCKS if size >= count), max(ROW_BLOCKS))
    row_blocks, launch = triton.cdiv(count, block_m), ROW_BLOCKS[block_m]
    wanted = launch.resident * multiprocessors // (row_blocks * blocks)
    splits = max(1, min(wanted, weight.columns // (_COLUMNS_A_ROW * block_m), _MAX_SPLITS))
    out = rows.new_empty(count, outputs)
    partials = rows.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    multiply_tiles[row_blocks, blocks, splits](
        rows=rows,
        words=weight.words,
        scales=weight.scales,
        zeros=weight.zeros,
        bias=bias,
        out=out,
        partials=partials,
        count=count,
        outputs=outputs,
        steps=steps,
        group_steps=weight.group_steps,
        FORMAT=weight.format,
        STEP=weight.step,
        STAGES=3 if words > 8 else 5,  # smaller tiles need more of them on their way
        BLOCK_M=block_m,
        BLOCK_N=TILE_OUTPUTS,
        num_warps=launch.warps,
        maxnreg=launch.registers,
    )
    if splits > 1:
        sum_splits[count, triton.cdiv(outputs, _SUM_BLOCK)](
            partials=partials,
            out=out,
            splits=splits,
            outputs=outputs,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK_N=_SUM_BLOCK,
            num_warps=4,
        )
    return out
