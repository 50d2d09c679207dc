"""The product by a weight that stays quantised in the GPU's memory."""

from collections.abc import Hashable

import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection
from tgi_eagle.backends.cuda.kernels.dequantize import dequantize, look_up
from tgi_eagle.backends.cuda.kernels.scaled_product import ROW_BLOCKS, multiply
from tgi_eagle.backends.cuda.kernels.scaled_tiles import TILE_OUTPUTS, tiled
from tgi_eagle.backends.scaled_weights import ScaledWeight

MAX_FUSED_ROWS = 256  # with more, cuBLAS's speed pays for writing the floats out
_SCRATCH_BYTES = 1 << 27  # for those floats


class ScaledProduct:
    """It keeps no scratch memory between calls, so any stream or graph may use it."""

    def __init__(
        self,
        weight: ScaledWeight,
        projection: Projection,
        device: torch.device,
        dtype: torch.dtype,
        multiprocessors: int,
    ) -> None:
        self._weight, self._inputs = tiled(weight, device), weight.inputs
        self._dtype, self._multiprocessors = dtype, multiprocessors
        self._bias, self._lora_up = (
            None if each is None else each.to(device, dtype, copy=True)  # a copy is aligned
            for each in (projection.bias, projection.lora_up)
        )
        input_ids = weight.input_ids
        if input_ids is None and weight.columns > weight.inputs:
            input_ids = torch.arange(weight.columns).clamp(max=weight.inputs - 1)
        self._input_ids = None if input_ids is None else input_ids.to(device)

    def __call__(self, rows: Tensor, lora_rows: Tensor | None) -> Tensor:
        if rows.shape[1:] != (self._inputs,):  # or a kernel would read outside them
            raise ValueError(f"rows of {self._inputs} inputs are expected, not {list(rows.shape)}")
        if not len(rows):
            return rows.new_empty(0, self._weight.outputs)
        if self._input_ids is not None:
            rows = rows.index_select(1, self._input_ids)
        if len(rows) <= MAX_FUSED_ROWS:
            result = multiply(_aligned(rows), self._weight, self._bias, self._multiprocessors)
        else:
            result = self._by_cublas(rows)
        if lora_rows is None:
            return result
        assert self._lora_up is not None
        return result.addmm_(lora_rows, self._lora_up.T)

    def weights_of(self, outputs: Tensor) -> Tensor:
        """Those rows of the weight's `dequantize()`, if its columns are the inputs in order."""
        return look_up(self._weight, outputs, self._inputs, self._dtype)

    @property
    def variant(self) -> Hashable:
        """Products that agree in this launch the same compiled kernels."""
        weight = self._weight
        sizes = (weight.outputs, weight.columns, weight.step, weight.group_steps)
        return weight.format, sizes, weight.scales.dtype, weight.zeros is None, self._bias is None

    def warm_up(self) -> None:
        """Compiles every kernel that a call may launch."""
        for count in (*ROW_BLOCKS, MAX_FUSED_ROWS + 1):
            self(self._weight.words.new_zeros(count, self._inputs, dtype=self._dtype), None)

    def _by_cublas(self, rows: Tensor) -> Tensor:
        """In slices of the outputs that are about equal, and as few as the scratch allows."""
        weight, blocks = self._weight, len(self._weight.words)
        most = max(1, _SCRATCH_BYTES // (TILE_OUTPUTS * weight.columns * rows.itemsize))  # blocks
        slices = -(-blocks // most)
        height = -(-blocks // slices) * TILE_OUTPUTS
        scratch = rows.new_empty(height, weight.columns)
        result = rows.new_empty(len(rows), weight.outputs)
        for start in range(0, weight.outputs, height):
            stop = min(start + height, weight.outputs)
            matrix, out = dequantize(weight, start, stop, scratch), result[:, start:stop]
            if self._bias is None:
                torch.mm(rows, matrix.T, out=out)
            else:
                torch.addmm(self._bias[start:stop], rows, matrix.T, out=out)
        return result


def _aligned(rows: Tensor) -> Tensor:
    """Triton would compile another kernel for rows that do not start at a multiple of 16 bytes."""
    if rows.is_contiguous() and rows.storage_offset() * rows.itemsize % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
