"""`quant_method: fp8`: e4m3 weights, with a scale for each tensor or each block."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from tgi_eagle.backends.scaled_weights import Fp8Weight
from tgi_eagle.loading.quantized.base import Format, Module
from tgi_eagle.loading.quantized.blocks import BlockMatrix, grid_shapes


class Fp8(Format):
    method: ClassVar = "fp8"
    tensor_keys: ClassVar = frozenset({"weight_scale", "weight_scale_inv"})

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3"] = "e4m3"

    @property
    def rounds_activations(self) -> bool:
        return True

    def matrix(self, module: Module) -> BlockMatrix:
        shape = module.matrix_shape("weight")
        module.refuse_both("weight_scale", "weight_scale_inv")
        # Either multiplies the codes, despite the name.
        key = "weight_scale" if "weight_scale" in module else "weight_scale_inv"
        blocks = [self.weight_block_size] if self.weight_block_size else [shape, (1, shape[1])]
        by_grid = {grid: block for block in blocks for grid in grid_shapes(shape, block)}
        module.require_shape(key, *by_grid)
        outputs, inputs = by_grid[module.shape(key)]
        return BlockMatrix(module, Fp8Weight, shape, min(inputs, shape[1]), outputs, key)
