"""Matrices of a byte a weight, with a scale for each block: a tensor, row, group or tile."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.backends.scaled_weights import Fp8Weight
from tgi_eagle.loading.quantized.matrix import StoredMatrix
from tgi_eagle.loading.quantized.packing import ceil_div

Block = tuple[int, int]  # its outputs and inputs

_FP8_NAN = 0x7F  # with either sign


@dataclass(frozen=True)
class BlockMatrix(StoredMatrix):
    block_outputs: int
    scale_key: str

    def codes(self, outputs: slice, inputs: slice) -> Tensor:
        dtype = torch.float8_e4m3fn if self.kind is Fp8Weight else torch.int8
        codes = self.module.read("weight", [dtype], (outputs, inputs)).view(torch.uint8)
        if self.kind is Fp8Weight and (codes & _FP8_NAN).max() == _FP8_NAN:
            raise self.module.error("weight", "holds NaN")
        return codes

    def scales(self, outputs: slice, groups: slice) -> Tensor:
        part = self._grid_part(self.scale_key, outputs, groups)
        return self._for_each_output(self.module.read_scales(self.scale_key, part), outputs)

    def zeros(self, outputs: slice, groups: slice) -> Tensor | None:
        if (key := "weight_zero_point") not in self.module:
            return None
        if self.kind is Fp8Weight:  # old files store these though they are 0
            if self.module.tensors[key].read(()).float().any():
                raise self.module.error(key, "must be 0 for FP8 weights")
            return None
        self.module.require_shape(key, self.module.shape(self.scale_key))
        zeros = self.module.read(key, [torch.int8], self._grid_part(key, outputs, groups))
        return self._for_each_output(zeros, outputs)

    def _grid_part(self, key: str, outputs: slice, groups: slice) -> tuple[slice, ...]:
        size = self.block_outputs
        blocks = slice(outputs.start // size, ceil_div(outputs.stop, size))
        return (blocks, groups)[: len(self.module.shape(key))]

    def _for_each_output(self, grid: Tensor, outputs: slice) -> Tensor:
        """From the part of the grid that covers `outputs`, to `[outputs, groups]`."""
        blocks = torch.arange(outputs.start, outputs.stop) // self.block_outputs
        return (grid if grid.ndim == 2 else grid.view(-1, 1))[blocks - blocks[0]]


def grid_shapes(shape: tuple[int, int], block: Block) -> list[tuple[int, ...]]:
    """The shapes in which writers store the scales of such blocks."""
    rows, columns = ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])
    shapes: list[tuple[int, ...]] = [(rows, columns)]
    if columns == 1:
        shapes += [(1,), ()] if rows == 1 else [(rows,)]
    return shapes
