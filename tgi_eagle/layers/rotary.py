"""RoPE: rotary position embeddings, with one axis or with M-RoPE's three."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.backends.base import Backend, Rotation
from tgi_eagle.core.step import Step

# The table grows in blocks of one shape, so an angle's bits never depend on when it was computed.
_BLOCK_POSITIONS = 1024


def plain_frequencies(base: float, head_dim: int) -> Tensor:
    """Unscaled frequencies, `[head_dim / 2]`."""
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return frequencies


class Rotary:
    def __init__(
        self,
        frequencies: Tensor,
        sections: Sequence[int] | None = None,
        scale: float = 1.0,
        interleaved: bool = False,
    ) -> None:
        """`sections` says how many of the frequencies follow time, height and width."""
        self.sections = None if sections is None else tuple(sections)
        self.interleaved = interleaved
        self._frequencies = frequencies  # [head_dim / 2]
        self._scale = scale
        counts = torch.tensor(sections or [len(frequencies)])
        self._axes = torch.arange(len(counts)).repeat_interleave(counts)  # [head_dim / 2]
        if sections and interleaved:  # the axes take turns, and time gets what is left over
            self._axes.zero_()
            for axis in (1, 2):
                self._axes[axis : 3 * sections[axis] : 3] = axis
        # [cos or sin, positions, head_dim / 2]
        self._table: NDArray[np.float32] = np.empty((2, 0, len(frequencies)), np.float32)

    def __call__(self, positions: Tensor, batch_invariant: bool = False) -> Rotation:
        """The angles for `positions` `[3, rows]`. Batch-invariant ones come from a table."""
        if not batch_invariant:
            if self._frequencies.device != positions.device:
                self._frequencies = self._frequencies.to(positions.device)
                self._axes = self._axes.to(positions.device)
            angles = positions.T[:, self._axes] * self._frequencies
            return Rotation(angles.cos() * self._scale, angles.sin() * self._scale)
        # NumPy's calls take a fraction of the time of PyTorch's.
        places = positions.numpy()
        try:
            rows = self._look_up(places)
        except IndexError:
            self._cover(int(places.max()))
            rows = self._look_up(places)
        return Rotation(torch.from_numpy(rows[0]), torch.from_numpy(rows[1]))

    def for_step(self, step: Step, backend: Backend) -> Rotation:
        """The same for a step's rows, in a pass that may be recorded."""
        invariant = backend.batch_invariant
        return backend.eager(lambda step: self(step.rotary_positions, invariant), step)

    def _look_up(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """`[3, rows]` to `[cos or sin, rows, head_dim / 2]`."""
        rows: NDArray[np.float32]
        if self.sections is None:
            rows = self._table.take(positions[0], axis=1)
        else:
            by_frequency = positions.T[:, self._axes.numpy()]
            rows = np.take_along_axis(self._table, by_frequency[None], axis=1).copy()
        return rows

    def _cover(self, position: int) -> None:
        blocks = []
        for start in range(self._table.shape[1], position + 1, _BLOCK_POSITIONS):
            angles = torch.arange(start, start + _BLOCK_POSITIONS)[:, None] * self._frequencies
            blocks.append(torch.stack([angles.cos(), angles.sin()]) * self._scale)
        if blocks:
            self._table = np.concatenate([self._table, *blocks], axis=1)
