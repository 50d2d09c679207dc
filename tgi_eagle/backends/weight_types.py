"""Weight types: the formats in which a linear layer's matrix is held, dense or quantised.

A new format is a subclass here, and an entry in the kernel table of each backend that serves it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.errors import SetupError

Kernel = TypeVar("Kernel")


class Weight(ABC):
    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """`[outputs, inputs]`."""

    @classmethod
    @abstractmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One weight whose outputs are those of `parts`, one after another."""

    @abstractmethod
    def shard(self, outputs: slice, inputs: slice) -> Self:
        """A part of the matrix. A format with blocks refuses a cut that would change a value."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The float32 `[outputs, inputs]` that every kernel for this type must multiply by."""


@dataclass(frozen=True)
class DenseWeight(Weight):
    values: Tensor  # [outputs, inputs], of any floating-point type

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.values for part in parts]))

    def shard(self, outputs: slice, inputs: slice) -> Self:
        return type(self)(self.values[outputs, inputs])

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class Int8Weight(Weight):
    """Eight bits a weight, and a scale for each output.

    Outputs come in blocks of `2 * stride`, in which output i is paired with output `i + stride`.
    A kernel loads a pair as one 16-bit number, so the second code has the first one's byte as its
    fraction. `quantize` allows for that when it rounds.
    """

    codes: Tensor  # [outputs, inputs], int8
    scales: Tensor  # [outputs], float32
    stride: int

    @classmethod
    def quantize(cls, weight: Weight, stride: int) -> Self:
        values = weight.dequantize()
        scales = values.abs().amax(1).clamp(min=1e-20) / 126
        first, second = _pairs(values / scales[:, None], stride)
        first = first.round().to(torch.int8)
        second = (second - _as_fraction(first)).round().to(torch.int8)
        return cls(_unpaired(first, second, len(values)), scales, stride)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        stride = parts[-1].stride
        if any(part.stride != stride or len(part.codes) % (2 * stride) for part in parts[:-1]):
            raise ValueError("int8 weights are concatenated in whole blocks of one size")
        codes = torch.cat([part.codes for part in parts])
        return cls(codes, torch.cat([part.scales for part in parts]), stride)

    def shard(self, outputs: slice, inputs: slice) -> Self:
        start, _, step = outputs.indices(len(self.codes))
        if start % (2 * self.stride) or step != 1:
            raise ValueError("a shard of an int8 weight must start where a block does")
        return type(self)(self.codes[outputs, inputs], self.scales[outputs], self.stride)

    def dequantize(self) -> Tensor:
        first, second = _pairs(self.codes, self.stride)
        values = _unpaired(first.float(), second + _as_fraction(first), len(self.codes))
        return values * self.scales[:, None]


def _pairs(matrix: Tensor, stride: int) -> tuple[Tensor, ...]:
    """`[outputs, inputs]` to the first and second halves of its blocks, padded with zeros."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % (2 * stride)))
    return torch.unflatten(padded, 0, (-1, 2, stride)).unbind(1)


def _unpaired(first: Tensor, second: Tensor, outputs: int) -> Tensor:
    return torch.stack([first, second], dim=1).flatten(0, 2)[:outputs]


def _as_fraction(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) / 256


def kernel_for(weight: Weight, table: Mapping[type[Weight], Kernel], backend: str) -> Kernel:
    if type(weight) not in table:
        raise SetupError(f"the {backend} backend has no kernel for {type(weight).__name__}")
    return table[type(weight)]
