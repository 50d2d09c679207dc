"""The weight types of quantised checkpoints, whose values are `(code - zero) * scale`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.weight_types import Weight

COLUMN_BLOCK = 32  # every group starts at a multiple of this, and so does the end of a row


class _Columns(NamedTuple):
    """Inputs sorted by group, each group padded to whole blocks by repeating its last input."""

    input_ids: Tensor  # [columns]
    group_ids: Tensor  # [columns]
    is_padding: Tensor  # [columns]
    group_size: int  # the largest that divides every group but the last

    @classmethod
    def of(cls, group_ids: Tensor) -> "_Columns":
        sorted_ids, order = group_ids.long().sort(stable=True)
        ids, counts = sorted_ids.unique_consecutive(return_counts=True)
        padded = counts + -counts % COLUMN_BLOCK
        groups = torch.arange(len(ids)).repeat_interleave(padded)
        places = torch.arange(len(groups)) - (padded.cumsum(0) - padded)[groups]
        starts, lasts = (counts.cumsum(0) - counts)[groups], counts[groups] - 1
        group_size = math.gcd(*(padded[:-1] if len(ids) > 1 else padded).tolist())
        return cls(order[starts + places.minimum(lasts)], ids[groups], places > lasts, group_size)

    def start_with(self, inputs: int) -> bool:
        """Whether the first columns are the inputs in order."""
        return torch.equal(self.input_ids[:inputs], torch.arange(inputs))


@dataclass(frozen=True)
class ScaledWeight(Weight):
    """Each `group_size` columns of an output share a scale and a zero. The last may be fewer.

    Column c multiplies input c, or `input_ids[c]` where a checkpoint scatters its groups. Padding
    columns have the value 0.
    """

    name: ClassVar[str]
    dtype: ClassVar[torch.dtype]  # of `codes`
    bits: ClassVar[int] = 8
    default_zero: ClassVar[int] = 0
    codes: Tensor  # [outputs, columns], as the subclass packs them
    scales: Tensor  # [outputs, groups], in float16, bfloat16 or float32
    zeros: Tensor | None  # [outputs, groups], of the codes' type; None: `default_zero` for all
    inputs: int
    group_size: int
    input_ids: Tensor | None = None  # [columns], int64

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, group_ids: Tensor
    ) -> Self:
        """`codes` is `[outputs, inputs]`, unpacked. `group_ids` `[inputs]` indexes the scales."""
        inputs, columns = codes.shape[1], _Columns.of(group_ids)
        codes = codes.view(torch.uint8)  # float8 cannot be indexed
        if len(columns.input_ids) > inputs or not columns.start_with(inputs):
            codes = _take_columns(codes, columns.input_ids)
            if zeros is None:
                codes[:, columns.is_padding] = cls.default_zero
            else:
                padded_groups = columns.group_ids[columns.is_padding]
                codes[:, columns.is_padding] = zeros[:, padded_groups].view(torch.uint8)
        return cls._arranged(cls._pack(codes), scales, zeros, inputs, columns)

    @classmethod
    def from_packed(
        cls, packed: Tensor, scales: Tensor, zeros: Tensor | None, group_ids: Tensor
    ) -> Self:
        """The same from uint8 `[outputs, bytes]`, which is unpacked only if columns must move."""
        inputs, columns = len(group_ids), _Columns.of(group_ids)
        if len(columns.input_ids) > inputs or not columns.start_with(inputs):
            return cls.from_codes(cls.unpack(packed)[:, :inputs], scales, zeros, group_ids)
        return cls._arranged(packed, scales, zeros, inputs, columns)

    @classmethod
    def _arranged(
        cls, packed: Tensor, scales: Tensor, zeros: Tensor | None, inputs: int, columns: _Columns
    ) -> Self:
        if zeros is not None and bool((zeros == cls.default_zero).all()):
            zeros = None
        kept = columns.group_ids[:: columns.group_size]
        return cls(
            packed.contiguous().view(cls.dtype),
            _take_columns(scales, kept),
            None if zeros is None else _take_columns(zeros, kept),
            inputs,
            columns.group_size,
            None if columns.start_with(inputs) else columns.input_ids,
        )

    @staticmethod
    def columns_for(group_ids: Tensor) -> int:
        """How many a weight with these groups would have."""
        return len(_Columns.of(group_ids).input_ids)

    @staticmethod
    def _pack(codes: Tensor) -> Tensor:
        """From the bytes of `[outputs, columns]`."""
        return codes

    @staticmethod
    def unpack(packed: Tensor) -> Tensor:
        return packed

    def unpacked(self) -> Tensor:
        """`[outputs, columns]`, a code each."""
        return self.unpack(self.codes)

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.inputs])

    def has_groups_of(self, other: "ScaledWeight") -> bool:
        own, theirs = self.input_ids, other.input_ids
        is_same_order = own is theirs if own is None or theirs is None else torch.equal(own, theirs)
        return is_same_order and (self.inputs, self.group_size) == (other.inputs, other.group_size)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if not all(part.has_groups_of(parts[0]) for part in parts):
            raise ValueError("scaled weights are concatenated only if their groups are alike")
        has_zeros = any(part.zeros is not None for part in parts)
        return replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=torch.cat([part.all_zeros() for part in parts]) if has_zeros else None,
        )

    def all_zeros(self) -> Tensor:
        """`[outputs, groups]`."""
        if self.zeros is not None:
            return self.zeros
        return torch.full(self.scales.shape, self.default_zero, dtype=self.codes.dtype)

    def shard(self, outputs: slice, inputs: slice) -> Self:
        """Any cut keeps the values: groups are split or padded to suit it."""
        zeros = None if self.zeros is None else self.zeros[outputs]
        rows = replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=zeros)
        if inputs.indices(self.inputs) == (0, self.inputs, 1):
            return rows
        group_ids = self.group_of_each_input()[inputs]
        return self.from_codes(rows._input_codes()[:, inputs], rows.scales, zeros, group_ids)

    def regrouped(self, group_ids: Tensor) -> Self:
        """The same values in smaller groups. `group_ids` `[inputs]` numbers them from 0."""
        old = group_ids.new_empty(int(group_ids.max()) + 1)
        old[group_ids] = self.group_of_each_input()
        zeros = None if self.zeros is None else self.zeros[:, old]
        return self.from_codes(self._input_codes(), self.scales[:, old], zeros, group_ids)

    def padded(self, outputs: int, inputs: int) -> Self:
        """With outputs and inputs of the value 0 at the end."""
        if self.shape == (outputs, inputs):
            return self
        group_ids, more = self.group_of_each_input(), inputs - self.inputs
        blank = self.all_zeros()[:, group_ids[-1:]].view(torch.uint8).expand(-1, more)
        codes = torch.cat([self._input_codes(), blank], dim=1)
        rows = (0, 0, 0, outputs - len(codes))
        return self.from_codes(
            functional.pad(codes, rows, value=self.default_zero),
            functional.pad(self.scales, rows),
            None if self.zeros is None else functional.pad(self.zeros, rows),
            torch.cat([group_ids, group_ids[-1:].expand(more)]),
        )

    def dequantize(self) -> Tensor:
        group_ids = torch.arange(self.columns, device=self.codes.device) // self.group_size
        zeros = self.default_zero if self.zeros is None else self.zeros[:, group_ids].float()
        values = (self.unpacked().float() - zeros) * self.scales[:, group_ids].float()
        if self.input_ids is None:
            return values[:, : self.inputs]
        return values[:, self._column_of_each_input()]

    def group_of_each_input(self) -> Tensor:
        return self._column_of_each_input() // self.group_size

    def _input_codes(self) -> Tensor:
        """The bytes of `[outputs, inputs]`."""
        codes = self.unpacked().view(torch.uint8)
        if self.input_ids is None:
            return codes[:, : self.inputs]
        return _take_columns(codes, self._column_of_each_input())

    def _column_of_each_input(self) -> Tensor:
        if self.input_ids is None:
            return torch.arange(self.inputs)
        columns = torch.arange(self.columns, device=self.input_ids.device)
        first = columns.new_empty(self.inputs)  # padding comes after the column that it repeats
        return first.scatter_reduce(0, self.input_ids, columns, "amin", include_self=False)


class Int4Weight(ScaledWeight):
    """Codes from 0 to 15, two in a uint8, the even column's in the low bits."""

    name, dtype, bits, default_zero = "int4", torch.uint8, 4, 8

    @staticmethod
    def _pack(codes: Tensor) -> Tensor:
        return codes[:, 0::2] | codes[:, 1::2] << 4

    @staticmethod
    def unpack(packed: Tensor) -> Tensor:
        return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)

    @property
    def columns(self) -> int:
        return 2 * self.codes.shape[1]


class ScaledInt8Weight(ScaledWeight):
    """Codes from -128 to 127. Unlike `Int8Weight`'s, they multiply the inputs as they are."""

    name, dtype = "int8", torch.int8


class Fp8Weight(ScaledWeight):
    """Codes in float8 e4m3, without zeros."""

    name, dtype = "fp8", torch.float8_e4m3fn


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """`matrix[:, columns]`, in a fraction of the time."""
    return matrix.gather(1, columns.expand(len(matrix), -1))
