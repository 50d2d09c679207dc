"""Rotary positions, with one axis or with M-RoPE's three."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_eagle.backends.base import Rotation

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
        self._frequencies = frequencies  # [head_dim / 2]
        self._scale = scale
        counts = torch.tensor(sections or [len(frequencies)])
        self._axes = torch.arange(len(counts)).repeat_interleave(counts)  # [head_dim / 2]
        if sections and interleaved:  # the axes take turns, and time gets what is left over
            self._axes.zero_()
            for axis in (1, 2):
                self._axes[axis : 3 * sections[axis] : 3] = axis
        self._table = torch.empty(2, 0, len(frequencies))  # [cos or sin, positions, head_dim / 2]

    def __call__(self, positions: Tensor, is_exact: bool = False) -> Rotation:
        """The angles for `positions` `[3, rows]`. Exact ones come from a table, on the CPU."""
        if not is_exact:
            if self._frequencies.device != positions.device:
                self._frequencies = self._frequencies.to(positions.device)
                self._axes = self._axes.to(positions.device)
            angles = positions.T[:, self._axes] * self._frequencies
            return Rotation(angles.cos() * self._scale, angles.sin() * self._scale)
        self._cover(int(positions.numpy().max()))
        if self.sections is None:
            return Rotation(*self._table.index_select(1, positions[0]).unbind())
        by_frequency = positions[self._axes].T.expand(2, -1, -1)
        return Rotation(*self._table.gather(1, by_frequency))

    def _cover(self, position: int) -> None:
        blocks = []
        for start in range(self._table.shape[1], position + 1, _BLOCK_POSITIONS):
            angles = torch.arange(start, start + _BLOCK_POSITIONS)[:, None] * self._frequencies
            blocks.append(torch.stack([angles.cos(), angles.sin()]) * self._scale)
        if blocks:
            self._table = torch.cat([self._table, *blocks], dim=1)
