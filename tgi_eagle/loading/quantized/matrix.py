"""Reads any part of a quantised matrix, and little else, whatever its format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.layers.weights import widened, within
from tgi_eagle.loading.quantized.base import Module

_WORD_CODES = 8  # the most that any format packs together


@dataclass(frozen=True)
class StoredMatrix(ABC):
    """The slices that a subclass is given start at whole words."""

    module: Module
    kind: type[ScaledWeight]
    shape: tuple[int, int]  # [outputs, inputs]
    group_size: int  # on average, if the groups are scattered

    def read(self, outputs: slice, inputs: slice) -> ScaledWeight:
        rows = widened(outputs, _WORD_CODES, self.shape[0])
        columns = widened(inputs, _WORD_CODES, self.shape[1])
        group_ids = self.group_ids()[columns]
        groups = slice(int(group_ids.min()), int(group_ids.max()) + 1)
        own, zeros = within(outputs, rows, self.shape[0]), self.zeros(rows, groups)
        weight = self.kind.from_packed(
            self.codes(rows, columns)[own],
            self.scales(rows, groups)[own],
            None if zeros is None else zeros[own],
            group_ids - groups.start,
        )
        return weight.shard(slice(None), within(inputs, columns, self.shape[1]))

    @property
    def weight_bytes(self) -> float:
        """About how many a weight takes, with its share of a scale."""
        return self.kind.bits / 8 + 2 / self.group_size

    def group_ids(self) -> Tensor:
        """`[inputs]`, the group of each."""
        return torch.arange(self.shape[1]) // self.group_size

    @abstractmethod
    def codes(self, outputs: slice, inputs: slice) -> Tensor:
        """`[outputs, bytes]` in uint8, as `kind` packs them."""

    @abstractmethod
    def scales(self, outputs: slice, groups: slice) -> Tensor:
        """`[outputs, groups]`."""

    @abstractmethod
    def zeros(self, outputs: slice, groups: slice) -> Tensor | None:
        """`[outputs, groups]`, or None for the usual zero of `kind`."""


def group_width(group_size: int | None, inputs: int) -> int:
    """A size of -1 or None stands for one group."""
    return inputs if group_size is None or group_size == -1 else min(group_size, inputs)
