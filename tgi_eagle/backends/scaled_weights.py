"""The weight types of quantised checkpoints, whose values are `(code - zero) * scale`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from tgi_eagle.backends.weight_types import Weight

COLUMN_BLOCK = 32  # every group starts at a multiple of this, and so does the end of a row


@dataclass(frozen=True)
class ScaledWeight(Weight):
    """Each `group_size` columns of an output share a scale and a zero. The last may be fewer.

    Column c multiplies input c, or `input_ids[c]` where a checkpoint scatters its groups. Padding
    columns have the value 0.
    """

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
        inputs = codes.shape[1]
        sorted_ids, order = group_ids.long().sort(stable=True)
        ids, counts = sorted_ids.unique_consecutive(return_counts=True)
        padded = counts + -counts % COLUMN_BLOCK
        group_size = math.gcd(*(padded[:-1] if len(ids) > 1 else padded).tolist())
        # Padding repeats a group's last input.
        groups = order.split(counts.tolist())
        places = [torch.arange(size) for size in padded.tolist()]
        pairs = list(zip(groups, places, strict=True))
        input_ids = torch.cat([group[place.clamp(max=len(group) - 1)] for group, place in pairs])
        is_padding = torch.cat([place >= len(group) for group, place in pairs])
        column_ids = ids.repeat_interleave(padded)

        if zeros is not None and bool((zeros == cls.default_zero).all()):
            zeros = None
        is_in_order = torch.equal(input_ids[:inputs], torch.arange(inputs))
        if not is_in_order or len(input_ids) > inputs:
            codes = codes.view(torch.uint8)[:, input_ids]  # float8 cannot be indexed
            blank = cls.default_zero if zeros is None else zeros[:, column_ids[is_padding]]
            codes[:, is_padding] = blank if isinstance(blank, int) else blank.view(torch.uint8)
        kept = column_ids[::group_size]
        return cls(
            cls._pack(codes.view(torch.uint8)),
            scales[:, kept],
            None if zeros is None else zeros[:, kept],
            inputs,
            group_size,
            None if is_in_order else input_ids,
        )

    @staticmethod
    @abstractmethod
    def _pack(codes: Tensor) -> Tensor:
        """From the bytes of `[outputs, columns]`."""

    def unpacked(self) -> Tensor:
        """`[outputs, columns]`, a code each."""
        return self.codes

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
        columns = self._column_of_each_input()[inputs]
        codes = self.unpacked()[outputs].view(torch.uint8)[:, columns]
        zeros = None if self.zeros is None else self.zeros[outputs]
        return self.from_codes(codes, self.scales[outputs], zeros, columns // self.group_size)

    def dequantize(self) -> Tensor:
        group_ids = torch.arange(self.columns, device=self.codes.device) // self.group_size
        zeros = self.default_zero if self.zeros is None else self.zeros[:, group_ids].float()
        values = (self.unpacked().float() - zeros) * self.scales[:, group_ids].float()
        if self.input_ids is None:
            return values[:, : self.inputs]
        return values[:, self._column_of_each_input()]

    def _column_of_each_input(self) -> Tensor:
        if self.input_ids is None:
            return torch.arange(self.inputs)
        columns = torch.arange(self.columns, device=self.input_ids.device)
        first = columns.new_empty(self.inputs)  # padding comes after the column that it repeats
        return first.scatter_reduce(0, self.input_ids, columns, "amin", include_self=False)


class Int4Weight(ScaledWeight):
    """Codes from 0 to 15, two in a uint8, the even column's in the low bits."""

    default_zero = 8

    @staticmethod
    def _pack(codes: Tensor) -> Tensor:
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def unpacked(self) -> Tensor:
        return torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)

    @property
    def columns(self) -> int:
        return 2 * self.codes.shape[1]


class ScaledInt8Weight(ScaledWeight):
    """Codes from -128 to 127. Unlike `Int8Weight`'s, they multiply the inputs as they are."""

    @staticmethod
    def _pack(codes: Tensor) -> Tensor:
        return codes.contiguous().view(torch.int8)


class Fp8Weight(ScaledWeight):
    """Codes in float8 e4m3, without zeros."""

    @staticmethod
    def _pack(codes: Tensor) -> Tensor:
        return codes.contiguous().view(torch.float8_e4m3fn)
