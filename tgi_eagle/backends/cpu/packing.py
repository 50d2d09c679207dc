"""Weight packing: lays each type of weight out in the order in which the kernels read them."""

import mmap
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.cpu.library import Kernels, Storage
from tgi_eagle.backends.cpu.recording import launch
from tgi_eagle.backends.weight_types import DenseWeight, IntegerWeight

_ARENA_BYTES = 64 << 20
CACHE_LINE = 64


class WeightArena:
    """Keeps matrices side by side on huge pages, since a pass streams through all of them."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)
        self.used_bytes = 0

    def empty_like(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.element_size()
        if size > len(self._spare):
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only some Linux kernels have huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._spare = torch.frombuffer(memory, dtype=torch.uint8)
        place = self._spare[:size].view(tensor.dtype).view(tensor.shape)
        self._spare = self._spare[size + -size % CACHE_LINE :]
        self.used_bytes += size + -size % CACHE_LINE
        return place

    def copy(self, tensor: Tensor) -> Tensor:
        return self.empty_like(tensor).copy_(tensor)


class Layout(NamedTuple):
    """A panel holds two vectors of outputs. In a gated layer they are gates and their values."""

    kernels: Kernels
    arena: WeightArena
    is_gated: bool

    def panels(self, matrix: Tensor) -> Tensor:
        """Cuts `[outputs, inputs]` into `[panels, 2, lanes, inputs]`, padded with zeros."""
        lanes = self.kernels.lanes
        if self.is_gated:
            halves = _padded(matrix.unflatten(0, (2, -1)), lanes)
            return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1).contiguous()
        return torch.unflatten(_padded(matrix, 2 * lanes), 0, (-1, 2, lanes)).contiguous()


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    """To a multiple of outputs, without a copy if it has one."""
    missing = -matrix.shape[-2] % multiple
    return functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix


class Packed(NamedTuple):
    """As `PackedLinear` in product.h describes it."""

    storage: Storage  # selects the kernel
    panels: Tensor
    scales: Tensor | None = None
    group_size: int = 0
    # The rest is for scaled weights.
    input_ids: Tensor | None = None
    columns: int = 0
    scale_storage: Storage = Storage.FLOAT32
    has_zeros: bool = False


def pack_dense(weight: DenseWeight, layout: Layout) -> Packed:
    panels = layout.panels(weight.values)
    if panels.dtype == torch.bfloat16:
        return Packed(Storage.BFLOAT16, layout.arena.copy(panels.permute(0, 3, 2, 1)))
    return Packed(Storage.FLOAT32, layout.arena.copy(panels.float().permute(0, 3, 1, 2)))


def pack_integers(storage: Storage, weight: IntegerWeight, layout: Layout) -> Packed:
    codes = layout.panels(weight.codes)
    sizes = len(codes), weight.inputs, weight.group_size
    panels = layout.arena.empty_like(codes)
    launch(layout.kernels, "pack_integers", codes, int(storage), *sizes, panels)
    scales = layout.arena.copy(layout.panels(weight.scales).permute(0, 3, 1, 2))
    return Packed(storage, panels, scales, weight.group_size)
