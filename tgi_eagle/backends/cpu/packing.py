"""Weight packing: lays each type of weight out in the order in which the kernels read them."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.cpu.library import Storage
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Weight

_ARENA_BYTES = 64 << 20
_CACHE_LINE = 64


class WeightArena:
    """Keeps matrices side by side on huge pages, since a pass streams through all of them."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.element_size()
        if size > len(self._spare):
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only some Linux kernels have huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._spare = torch.frombuffer(memory, dtype=torch.uint8)
        place = self._spare[:size].view(tensor.dtype).view(tensor.shape)
        self._spare = self._spare[size + -size % _CACHE_LINE :]
        return place.copy_(tensor)


class Layout(NamedTuple):
    """A panel holds two vectors of outputs. In a gated layer they are gates and their values."""

    lanes: int
    is_gated: bool

    def stride(self, outputs: int) -> int:
        """How far apart two outputs are that have the same lane of a panel."""
        return outputs // 2 if self.is_gated else self.lanes

    def panels(self, matrix: Tensor) -> Tensor:
        """Cuts `[outputs, inputs]` into `[panels, 2, lanes, inputs]`, padded with zeros."""
        if self.is_gated:
            halves = matrix.unflatten(0, (2, -1))
            halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % self.lanes))
            return torch.unflatten(halves, 1, (-1, self.lanes)).transpose(0, 1).contiguous()
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % (2 * self.lanes)))
        return torch.unflatten(padded, 0, (-1, 2, self.lanes)).contiguous()


class Packed(NamedTuple):
    storage: Storage  # selects the kernel
    panels: Tensor  # as `PackedLinear` in linear.h describes them
    scales: Tensor | None = None  # [panels, 2, lanes, 1]


def pack_dense(weight: DenseWeight, layout: Layout) -> Packed:
    panels = layout.panels(weight.values)
    if panels.dtype == torch.bfloat16:
        return Packed(Storage.BFLOAT16, panels.permute(0, 3, 2, 1))
    return Packed(Storage.FLOAT32, panels.float().permute(0, 3, 1, 2))


def pack_int8(weight: Int8Weight, layout: Layout) -> Packed:
    if weight.stride != layout.stride(weight.shape[0]):
        raise ValueError("this int8 weight was quantised for another layout of its outputs")
    # The kernel reads the first code of a pair shifted left by 24 bits, and the second by 8.
    shifts = torch.tensor([2.0**-24, 2.0**-8])[:, None, None]
    scales = layout.panels(weight.scales[:, None]) * shifts
    return Packed(Storage.INT8, layout.panels(weight.codes).permute(0, 3, 2, 1), scales)


# The kernel table: the types of weight that this backend multiplies by.
PACKERS: dict[type[Weight], Callable[[Any, Layout], Packed]] = {
    DenseWeight: pack_dense,
    Int8Weight: pack_int8,
}
