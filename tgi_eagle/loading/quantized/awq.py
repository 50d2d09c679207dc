"""AWQ's `gemm` layout: `[inputs, outputs / 8]` words, whose eight outputs are interleaved."""

from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.scaled_weights import Int4Weight
from tgi_eagle.loading.quantized.base import WORDS, Format, GroupSize, Module
from tgi_eagle.loading.quantized.matrix import StoredMatrix, group_width
from tgi_eagle.loading.quantized.packing import ceil_div, packed_codes, unpacked_codes, word_slice

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, that hold each of its outputs


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Gemm = Annotated[Literal["gemm"] | None, BeforeValidator(_lower_case)]


class Awq(Format):
    method: ClassVar = "awq"
    tensor_keys: ClassVar = frozenset({"qweight", "qzeros", "scales"})

    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    # Writers name the layout under any of these.
    version: Gemm = None
    format: Gemm = None
    checkpoint_format: Gemm = None
    backend: str | None = None
    rotation: None = None
    adapter: None = None

    def model_post_init(self, context: Any) -> None:
        if self.backend == "llm-awq":
            raise ValueError("backend 'llm-awq' is not supported, since its layout is not gemm")

    def matrix(self, module: Module) -> "AwqMatrix":
        module.refuse_both("weight", "qweight")
        inputs, words = module.matrix_shape("qweight")
        size = group_width(self.group_size, inputs)
        module.require_shape("scales", (ceil_div(inputs, size), 8 * words))
        module.require_shape("qzeros", (ceil_div(inputs, size), words))
        return AwqMatrix(module, Int4Weight, (8 * words, inputs), size)


class AwqMatrix(StoredMatrix):
    def codes(self, outputs: slice, inputs: slice) -> Tensor:
        stored = packed_codes(
            self.module.read("qweight", WORDS, (inputs, word_slice(outputs, 4))), 4
        )
        if len(stored) % 2:
            stored = functional.pad(stored, (0, 0, 0, 1))
        # Pairs of inputs are joined first, so that half as many bytes are transposed.
        even, odd = stored[0::2], stored[1::2]
        halves = [(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)]
        low, high = (half.T.contiguous().view(-1, 4, len(even)) for half in halves)
        by_output = [(high if nibble % 2 else low)[:, nibble // 2] for nibble in _NIBBLES]
        return torch.stack(by_output, dim=1).flatten(0, 1)

    def scales(self, outputs: slice, groups: slice) -> Tensor:
        return self.module.read_scales("scales", (groups, outputs)).T

    def zeros(self, outputs: slice, groups: slice) -> Tensor:
        words = self.module.read("qzeros", WORDS, (groups, word_slice(outputs, 4)))
        nibbles = unpacked_codes(words, 4).view(len(words), -1, 8)
        return nibbles[:, :, _NIBBLES].flatten(1).T
