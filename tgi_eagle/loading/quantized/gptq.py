"""GPTQ: `[words of inputs, outputs]`, in groups that `g_idx` may scatter."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel
from torch import Tensor

from tgi_eagle.loading.quantized.base import WORDS, Format, GroupSize, Module
from tgi_eagle.loading.quantized.matrix import StoredMatrix, group_width
from tgi_eagle.loading.quantized.packing import (
    KINDS,
    ceil_div,
    packed_codes,
    unpacked_codes,
    word_count,
    word_slice,
)

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}

Layout = Literal["gptq", "gptq_v2"] | None


class _Override(BaseModel):
    """For the modules that a pattern names. We tell those by their tensors."""

    bits: Literal[4, 8] | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    adapter: None = None


class Gptq(Format):
    method: ClassVar = "gptq"
    tensor_keys: ClassVar = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    bits: Literal[4, 8]
    group_size: GroupSize = 128
    desc_act: bool = False
    sym: bool | None = None
    dynamic: dict[str, _Override | Literal[False]] | None = None
    # Writers name the layout under either of these.
    checkpoint_format: Layout = None
    format: Layout = None
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: None = None
    adapter: None = None

    def model_post_init(self, context: Any) -> None:
        if self.format and self.checkpoint_format not in (None, self.format):
            raise ValueError("format and checkpoint_format name different layouts")

    def matrix(self, module: Module) -> "GptqMatrix":
        module.refuse_both("weight", "qweight")
        overrides = [each for each in (self.dynamic or {}).values() if each]
        (words, outputs), (groups, _) = map(module.matrix_shape, ("qweight", "scales"))
        all_bits = [self.bits, *(each.bits for each in overrides if each.bits)]
        bits_by_shape = {(groups, word_count(outputs, bits)): bits for bits in all_bits}
        module.require_shape("qzeros", *bits_by_shape)
        bits = bits_by_shape[module.matrix_shape("qzeros")]

        inputs = words * 32 // bits
        stated = [self.group_size, *(each.group_size for each in overrides if each.group_size)]
        sizes = {group_width(size, inputs) for size in stated}
        module.require_shape("scales", *((ceil_div(inputs, size), outputs) for size in sizes))
        fitting = [size for size in sizes if ceil_div(inputs, size) == groups]
        if "g_idx" not in module and groups > 1 and (self.desc_act or len(fitting) > 1):
            raise module.error("g_idx", "is missing")
        return GptqMatrix(
            module,
            KINDS[bits],
            (outputs, inputs),
            fitting[0],
            is_v1=(self.checkpoint_format or self.format) != "gptq_v2",
            is_symmetric=bool(self.sym) and all(each.sym is not False for each in overrides),
        )


@dataclass(frozen=True)
class GptqMatrix(StoredMatrix):
    is_v1: bool  # it stores each zero less 1
    is_symmetric: bool

    def group_ids(self) -> Tensor:
        if "g_idx" not in self.module:
            return super().group_ids()
        return self.module.read_group_ids("g_idx", self.shape[1], self.module.shape("scales")[0])

    def codes(self, outputs: slice, inputs: slice) -> Tensor:
        bits = self.kind.bits
        words = self.module.read("qweight", WORDS, (word_slice(inputs, bits), outputs))
        return packed_codes(words.T, bits)

    def scales(self, outputs: slice, groups: slice) -> Tensor:
        return self.module.read_scales("scales", (groups, outputs)).T

    def zeros(self, outputs: slice, groups: slice) -> Tensor:
        bits = self.kind.bits
        words = self.module.read("qzeros", WORDS, (groups, word_slice(outputs, bits)))
        if self.is_v1:  # GPTQModel subtracts from whole words, so a 0 borrows from its neighbour
            words = words + _ONE_IN_EACH_CODE[bits]
        zeros = unpacked_codes(words, bits)[:, : outputs.stop - outputs.start].T
        if self.is_symmetric and (zeros != self.kind.default_zero).any():
            raise self.module.error(
                "qzeros", "is off centre, so the config's sym or checkpoint_format is wrong"
            )
        return zeros
