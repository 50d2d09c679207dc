"""compressed-tensors, as llm-compressor writes it.

A module's scheme is the one that its tensors fit. The config's `targets` would not do, since they
name modules as the writer's release of transformers did.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import BaseModel, PositiveInt, field_validator
from torch import Tensor

from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight
from tgi_eagle.loading.quantized.base import INDICES, WORDS, Format, GroupSize, Module
from tgi_eagle.loading.quantized.blocks import Block, BlockMatrix, grid_shapes
from tgi_eagle.loading.quantized.matrix import group_width
from tgi_eagle.loading.quantized.packing import (
    KINDS,
    ceil_div,
    packed_codes,
    unpacked_codes,
    word_count,
    word_slice,
)

_Layout = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
]


class _Scheme(BaseModel):
    """How some modules' weights are rounded."""

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None
    dynamic: Literal[False] = False

    @field_validator("block_structure", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    def model_post_init(self, context: Any) -> None:
        if self.type == "float" and self.num_bits == 4:
            raise ValueError("FP4 weights are not supported")
        if self.strategy == "group" and self.group_size is None:
            raise ValueError("group_size is missing")
        if self.strategy == "block" and self.block_structure is None:
            raise ValueError("block_structure is missing")

    @property
    def is_scattered(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, outputs: int, inputs: int) -> Block:
        if self.block_structure:
            return min(self.block_structure[0], outputs), min(self.block_structure[1], inputs)
        if self.strategy == "tensor" or (self.strategy is None and self.group_size is None):
            return outputs, inputs
        return 1, group_width(self.group_size, inputs)


class _Group(BaseModel):
    format: _Layout | None = None
    weights: _Scheme | None = None
    input_activations: Any = None
    output_activations: Any = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _Place(BaseModel):
    location: Literal["weight_input", "weight_output"]  # the others act on activations


class _Transform(BaseModel):
    apply: list[_Place] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class CompressedTensors(Format):
    method: ClassVar = "compressed-tensors"
    tensor_keys: ClassVar = frozenset(
        {"weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"}
    )

    format: _Layout | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None
    config_groups: dict[str, _Group] | None = None

    def model_post_init(self, context: Any) -> None:
        if self.format == "dense" and self.has_weights:
            raise ValueError("format 'dense' is not supported; save it with save_compressed=True")

    @property
    def _groups(self) -> list[_Group]:
        return list((self.config_groups or {}).values())

    @property
    def _schemes(self) -> list[_Scheme]:
        return [group.weights for group in self._groups if group.weights]

    @property
    def quantize_names(self) -> tuple[str, ...]:
        is_fp8 = self.has_weights and all(scheme.type == "float" for scheme in self._schemes)
        return (self.method, "fp8") if is_fp8 else (self.method,)

    @property
    def has_weights(self) -> bool:
        return bool(self._schemes)

    @property
    def rounds_activations(self) -> bool:
        return any(group.input_activations or group.output_activations for group in self._groups)

    @property
    def changes_basis(self) -> bool:
        return bool(self.transform_config and self.transform_config.config_groups)

    def matrix(self, module: Module) -> BlockMatrix:
        is_packed = "weight" not in module
        shape, schemes = self._fitting_words(module) if is_packed else self._fitting_bytes(module)
        grids = [grid_shapes(shape, scheme.block(*shape)) for scheme in schemes]
        module.require_shape("weight_scale", *(grid for own in grids for grid in own))
        stored = module.shape("weight_scale")
        schemes = [scheme for scheme, own in zip(schemes, grids, strict=True) if stored in own]
        if len({scheme.block(*shape) for scheme in schemes}) > 1:
            raise module.error("weight_scale", "fits several of the config's groups")
        if not any(scheme.symmetric for scheme in schemes) and "weight_zero_point" not in module:
            raise module.error("weight_zero_point", "is missing")
        if all(scheme.is_scattered for scheme in schemes) and "weight_g_idx" not in module:
            raise module.error("weight_g_idx", "is missing")

        scheme = schemes[0]
        outputs, inputs = scheme.block(*shape)
        if is_packed:
            kind = KINDS[scheme.num_bits]
            return _PackedMatrix(module, kind, shape, inputs, outputs, "weight_scale")
        kind = Fp8Weight if scheme.type == "float" else ScaledInt8Weight
        return _Matrix(module, kind, shape, inputs, outputs, "weight_scale")

    def _fitting_words(self, module: Module) -> tuple[tuple[int, int], list[_Scheme]]:
        """The shape of a packed matrix, and the schemes whose codes would take its words."""
        stored = module.matrix_shape("weight_packed")
        module.require_shape("weight_shape", (2,))
        outputs, inputs = module.read("weight_shape", INDICES).tolist()
        schemes = [scheme for scheme in self._schemes if scheme.type == "int"]
        if not schemes:
            raise module.error("weight_packed", "fits none of the config's groups")
        shapes = [(outputs, word_count(inputs, scheme.num_bits)) for scheme in schemes]
        module.require_shape("weight_packed", *shapes)
        fitting = [scheme for scheme, own in zip(schemes, shapes, strict=True) if own == stored]
        return (outputs, inputs), fitting

    def _fitting_bytes(self, module: Module) -> tuple[tuple[int, int], list[_Scheme]]:
        """The same for one that is not packed. Its type is checked as it is read."""
        module.refuse_both("weight", "weight_packed")
        shape = module.matrix_shape("weight")
        kind = "float" if module.dtype("weight").is_floating_point else "int"
        if not (schemes := [scheme for scheme in self._schemes if scheme.type == kind]):
            raise module.error("weight", f"is {kind}, which none of the config's groups is")
        return shape, schemes


@dataclass(frozen=True)
class _Matrix(BlockMatrix):
    def group_ids(self) -> Tensor:
        in_order, key = super().group_ids(), "weight_g_idx"
        if key not in self.module:
            return in_order
        return self.module.read_group_ids(key, self.shape[1], int(in_order[-1]) + 1)


class _PackedMatrix(_Matrix):
    def codes(self, outputs: slice, inputs: slice) -> Tensor:
        bits = self.kind.bits
        words = self.module.read("weight_packed", WORDS, (outputs, word_slice(inputs, bits)))
        return packed_codes(words, bits)

    def zeros(self, outputs: slice, groups: slice) -> Tensor | None:
        module, key, bits = self.module, "weight_zero_point", self.kind.bits
        if key not in module:
            return None
        if module.dtype(key) not in WORDS:  # one for the tensor, or from an old writer: signed
            zeros = super().zeros(outputs, groups)
            assert zeros is not None
            if self.kind is Int4Weight and not -8 <= zeros.min() <= zeros.max() < 8:
                raise module.error(key, "holds a zero of more than 4 bits")
            return (zeros + 8).view(torch.uint8) if self.kind is Int4Weight else zeros
        all_groups = ceil_div(self.shape[1], self.group_size)
        module.require_shape(key, (word_count(self.shape[0], bits), all_groups))
        words = module.read(key, WORDS, (word_slice(outputs, bits), groups))  # along the outputs
        return unpacked_codes(words.T, bits)[:, : outputs.stop - outputs.start].T
