"""Weight types: the formats in which a linear layer's matrix is held, dense or quantised.

A new format is a subclass here, and an entry in the kernel table of each backend that serves it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.errors import SetupError

Kernel = TypeVar("Kernel")

BLOCK = 64  # inputs. An integer weight's rows and groups are padded to whole blocks.
MAX_GROUP_SIZE = 1024  # quantize.h shows that no sum overflows up to this
_ELEMENTS_AT_ONCE = 1 << 18  # while rounding, so that the float32 copies stay in the cache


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
class IntegerWeight(Weight):
    """Integers, with a scale for each group of an output's inputs. The last may be shorter.

    The kernels round their rows in the same groups, and add a group's products in 32 bits.
    """

    dtype: ClassVar[torch.dtype]
    codes: Tensor  # [outputs, inputs padded to whole blocks]
    scales: Tensor  # [outputs, groups], float32
    inputs: int
    group_size: int

    @classmethod
    def quantize(cls, values: Tensor, group_size: int) -> Self:
        """Rounds `[outputs, inputs]`."""
        if group_size % BLOCK or not 0 < group_size <= MAX_GROUP_SIZE:
            raise ValueError(f"a group is a multiple of {BLOCK} inputs, up to {MAX_GROUP_SIZE}")
        outputs, inputs = values.shape
        codes = torch.empty(outputs, inputs + -inputs % BLOCK, dtype=cls.dtype)
        scales = torch.empty(outputs, -(-inputs // group_size), dtype=torch.float32)
        rows = 1 + _ELEMENTS_AT_ONCE // inputs
        for own in (slice(start, start + rows) for start in range(0, outputs, rows)):
            padded = functional.pad(values[own].float(), (0, -inputs % group_size))
            groups = cls._to_kernel_basis(padded).view(len(padded), -1, group_size)
            largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
            groups = groups / largest
            factors = cls._factors(groups)
            codes[own] = groups.mul_(factors).round_().flatten(1)[:, : codes.shape[1]]
            scales[own] = (largest / factors)[:, :, 0]
        return cls(codes, scales, inputs, group_size)

    @staticmethod
    @abstractmethod
    def _factors(groups: Tensor) -> Tensor | float:
        """What turns `[outputs, groups, group_size]`, each at most 1 in magnitude, into codes."""

    @staticmethod
    def _to_kernel_basis(matrix: Tensor) -> Tensor:
        return matrix

    @staticmethod
    def _from_kernel_basis(matrix: Tensor) -> Tensor:
        return matrix

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.inputs])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len({(part.inputs, part.group_size) for part in parts}) > 1:
            raise ValueError("integer weights are concatenated only if their groups are alike")
        codes = torch.cat([part.codes for part in parts])
        return replace(parts[0], codes=codes, scales=torch.cat([part.scales for part in parts]))

    def shard(self, outputs: slice, inputs: slice) -> Self:
        (start, stop, step), size = inputs.indices(self.inputs), self.group_size
        if step != 1 or start % size or (stop % size and stop != self.inputs):
            raise ValueError("a shard of an integer weight must hold whole groups")
        codes = self.codes[outputs, start : stop + -stop % BLOCK]
        scales = self.scales[outputs, start // size : -(-stop // size)]
        return replace(self, codes=codes, scales=scales, inputs=stop - start)

    def dequantize(self) -> Tensor:
        scales = self.scales.repeat_interleave(self.group_size, dim=1)[:, : self.codes.shape[1]]
        return self._from_kernel_basis(self.codes * scales)[:, : self.inputs]


class Int16Weight(IntegerWeight):
    """A group's L2 norm is at most 65,000 and a row's 32,700, so their product fits 32 bits."""

    dtype = torch.int16

    @staticmethod
    def _factors(groups: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(groups, dim=2, keepdim=True)
        return (65_000 / norms).clamp(max=32_767)


class Int8Weight(IntegerWeight):
    """The kernels give each block of a row a Hadamard transform, which spreads its outliers.

    The codes are those of the weight times the inverse of that.
    """

    dtype = torch.int8

    @staticmethod
    def _factors(groups: Tensor) -> float:
        return 127.0

    @staticmethod
    def _to_kernel_basis(matrix: Tensor) -> Tensor:
        return (matrix.reshape(-1, BLOCK) @ (hadamard() / BLOCK)).view(matrix.shape)

    @staticmethod
    def _from_kernel_basis(matrix: Tensor) -> Tensor:
        return (matrix.reshape(-1, BLOCK) @ hadamard().T).view(matrix.shape)


@cache
def hadamard() -> Tensor:
    """What the int8 kernels multiply a block by: Sylvester's matrix, with some rows negated."""
    signs = [
        [
            (-1) ** ((row & column).bit_count() + (row & row >> 3).bit_count())
            for column in range(BLOCK)
        ]
        for row in range(BLOCK)
    ]
    return torch.tensor(signs, dtype=torch.float32)


def kernel_for(weight: Weight, table: Mapping[type[Weight], Kernel], backend: str) -> Kernel:
    if type(weight) not in table:
        raise SetupError(f"the {backend} backend has no kernel for {type(weight).__name__}")
    return table[type(weight)]
