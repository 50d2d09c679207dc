"""The transformer layers that all towers have, run in slices so that decoding can go on between."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend, Linear, Norm, Rotation

# Work that yields wherever it may pause, and returns its result.
Sliced = Generator[None, None, Tensor]

_ROWS_A_THREAD = 128  # of a slice on a CPU, whose activations then stay in the caches


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    """Its parts, in order of use."""

    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear  # with its activation, and its gate if it has one
    down: Linear
    is_windowed: bool = False


@dataclass(frozen=True)
class Encoder:
    backend: Backend
    layers: Sequence[EncoderLayer]
    heads: int

    def __call__(
        self,
        hidden: Tensor,
        tiles: Sequence[int],
        windows: Sequence[int] = (),
        rotation: Rotation | None = None,
    ) -> Sliced:
        """`[patches, width]` to the same.

        `tiles` are the `cu_seqlens` of full layers, and `windows` those of windowed ones.
        """
        rows, width = hidden.shape
        attention = self.backend.encoder_attention(rows, self.heads, width // self.heads)
        slices = row_slices(rows, self.backend)
        states = [hidden[own] for own in slices]
        del hidden  # so that the first layer frees it
        for layer in self.layers:
            for own, state in zip(slices, states, strict=True):
                angles = rotation and Rotation(rotation.cos[own], rotation.sin[own])
                attention.store(layer.qkv(state, layer.attention_norm), own.start, angles)
                yield
            cu_seqlens = windows if layer.is_windowed else tiles
            for index, own in enumerate(slices):
                attended = attention.attend(own.start, own.stop, cu_seqlens)
                yield
                state = layer.output(attended, residual=states[index])
                states[index] = layer.down(layer.up(state, layer.mlp_norm), residual=state)
                yield
        del attention  # its keys and values are the largest tensors here
        return _joined(states)

    def project(self, layer: Callable[[Tensor], Tensor], rows: Tensor) -> Sliced:
        """A layer before or after the others."""
        parts = []
        for own in row_slices(len(rows), self.backend):
            parts.append(layer(rows[own]))
            yield
        return _joined(parts)


def run_whole(work: Sliced) -> Tensor:
    while True:
        try:
            next(work)
        except StopIteration as stop:
            result: Tensor = stop.value
            return result


def row_slices(rows: int, backend: Backend) -> list[slice]:
    size = rows if backend.is_async else _ROWS_A_THREAD * backend.threads
    return [slice(start, stop) for start, stop in pairwise([*range(0, rows, size), rows])]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
