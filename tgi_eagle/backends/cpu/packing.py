"""Lays weights out in the order in which the kernels read them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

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


def pair_up(matrices: list[Tensor], lanes: int) -> Tensor:
    """Cuts `[outputs, inputs]` into `[panels, 2, lanes, inputs]`, padded with zeros.

    One matrix fills both vectors of each panel. Two, a gate and its values, fill one each.
    """
    outputs = 2 * lanes // len(matrices)
    padded = [functional.pad(matrix, (0, 0, 0, -len(matrix) % outputs)) for matrix in matrices]
    return torch.cat([m.unflatten(0, (-1, outputs // lanes, lanes)) for m in padded], dim=1)


def pack_weights(matrices: list[Tensor], lanes: int, arena: WeightArena) -> Tensor:
    """The panels of `PackedLinear`: bfloat16 if the weights are, otherwise float32."""
    panels = pair_up(matrices, lanes)
    if panels.dtype == torch.bfloat16:
        return arena.copy(panels.permute(0, 3, 2, 1))
    return arena.copy(panels.float().permute(0, 3, 1, 2))


def pack_in_eight_bits(
    matrices: list[Tensor], lanes: int, arena: WeightArena
) -> tuple[Tensor, Tensor]:
    """Panels of 16-bit pairs as `Int8Weights` reads them, and a scale for each output."""
    panels = pair_up(matrices, lanes).float()
    steps = panels.abs().amax(3, keepdim=True).clamp(min=1e-20) / 126
    first, second = (panels / steps).unbind(1)
    low = first.round().int() & 0xFF
    pairs = (second - low / 256).round().int() * 256 + low
    scales = steps * torch.tensor([2.0**-24, 2.0**-8])[:, None, None]
    return arena.copy(pairs.short().transpose(1, 2)), scales
