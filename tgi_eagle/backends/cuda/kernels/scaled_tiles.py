"""A scaled weight as a GPU holds it.

A tile is the codes of `TILE_OUTPUTS` outputs for `step` columns of one group. The tiles of such a
block of outputs lie end to end, so a program reads one run of memory.

A tile's columns are cut into planes: four for 4 bits, two for 8. A 32-bit word holds two adjacent
columns of each plane, 16 bits apart, with the first plane's in the lowest bits. A shift and a mask
then leave two columns in one register, which is how a tensor core takes them.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight, ScaledWeight

TILE_OUTPUTS = 128
_TILE_ROW_BYTES = 64  # at most
_BYTES_AT_ONCE = 1 << 24  # while tiling, so that the copies take little of the device's memory
_FORMATS: dict[type[ScaledWeight], str] = {
    Int4Weight: "int4",
    ScaledInt8Weight: "int8",
    Fp8Weight: "e4m3",
}


class TiledWeight(NamedTuple):
    format: str  # a kernel's `FORMAT`
    words: Tensor  # [blocks, steps, TILE_OUTPUTS, words], int32
    scales: Tensor  # [blocks, groups, TILE_OUTPUTS]
    zeros: Tensor | None  # [blocks, groups, TILE_OUTPUTS], int32, with the zero in both halves
    outputs: int
    step: int  # columns
    group_steps: int

    @property
    def columns(self) -> int:
        return self.words.shape[1] * self.step


def tiled(weight: ScaledWeight, device: torch.device) -> TiledWeight:
    codes = weight.codes.view(torch.uint8)
    outputs, row_bytes = codes.shape
    codes_a_byte = weight.columns // row_bytes
    step = math.gcd(weight.group_size, weight.columns, _TILE_ROW_BYTES * codes_a_byte)
    blocks, steps = triton.cdiv(outputs, TILE_OUTPUTS), weight.columns // step
    shape = (blocks, steps, TILE_OUTPUTS, step // codes_a_byte)
    tiles = torch.empty(shape, dtype=torch.uint8, device=device)
    at_once = max(1, _BYTES_AT_ONCE // (TILE_OUTPUTS * row_bytes))  # blocks
    for own, part in zip(tiles.split(at_once), codes.split(at_once * TILE_OUTPUTS), strict=True):
        in_steps = _in_blocks(part.to(device)).unflatten(2, (steps, -1))
        own.copy_(_in_planes(in_steps, codes_a_byte).transpose(1, 2))

    zeros = None
    if weight.zeros is not None:
        zeros = _by_group(weight.zeros.view(torch.uint8).int() * 0x1_0001, device)
    return TiledWeight(
        format=_FORMATS[type(weight)],
        words=tiles.view(torch.int32),
        scales=_by_group(weight.scales, device),
        zeros=zeros,
        outputs=outputs,
        step=step,
        group_steps=weight.group_size // step,
    )


def _in_blocks(matrix: Tensor) -> Tensor:
    """`[outputs, width]` to `[blocks, TILE_OUTPUTS, width]`, padded with zeros."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % TILE_OUTPUTS))
    return padded.reshape(-1, TILE_OUTPUTS, matrix.shape[1])


def _by_group(matrix: Tensor, device: torch.device) -> Tensor:
    return _in_blocks(matrix).transpose(1, 2).contiguous().to(device)


def _in_planes(codes: Tensor, codes_a_byte: int) -> Tensor:
    """Reorders the bytes `[..., bytes of a step]`, which hold the columns in order."""
    if codes_a_byte == 1:
        return torch.stack(codes.chunk(2, dim=-1), dim=-1).flatten(-2)
    first, second, third, fourth = codes.chunk(4, dim=-1)  # a byte is two adjacent columns
    even = [first & 15 | second << 4, third & 15 | fourth << 4]
    odd = [first >> 4 | second & 0xF0, third >> 4 | fourth & 0xF0]
    return torch.stack(even + odd, dim=-1).flatten(-2)
