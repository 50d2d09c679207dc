"""The draft's steps, built on the device for sequences whose lengths the host does not know yet."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tgi_eagle.core.step import Step


@dataclass(frozen=True)
class DeviceSteps:
    """Every sequence has as many rows as the others. Those that it does not need are padding."""

    page_table: Tensor  # [batch, pages]
    rotary_offsets: Tensor  # [batch], from a logical position to a rotary one
    page_size: int
    spare_slot: int
    prefix_start: int

    def chains(self, starts: Tensor, tokens: Tensor, lengths: Tensor) -> tuple[Step, Tensor]:
        """The step for `tokens` `[batch, longest]`, and each sequence's last row in it."""
        batch, longest = tokens.shape
        offsets = self._arange(longest)
        positions, is_real = starts[:, None] + offsets, offsets < lengths[:, None]
        slots = self._slots(positions, is_real)
        rotary = positions + self.rotary_offsets[:, None]
        positions = positions.where(is_real, -1)
        step = self._step(tokens, rotary, positions, slots, prefix_ends=positions + 1)
        return step, self._arange(batch) * longest + (lengths - 1).clamp_(min=0)

    def levels(self, roots: Tensor, may_grow: Tensor, count: int, width: int) -> "Levels":
        """Below the roots at these positions. Node i of all levels is stored i entries after."""
        batch, is_real = len(roots), may_grow[:, None] > 0
        slots = self._slots(roots[:, None] + 1 + self._arange(count * width), is_real)
        slots = slots.view(batch, count, width).transpose(0, 1).contiguous()
        positions = roots[:, None] + 1 + self._arange(count)[:, None, None]  # [count, batch, 1]
        rotary = (positions + self.rotary_offsets[:, None]).repeat(1, 1, width)
        positions = positions.where(is_real, -1).repeat(1, 1, width)
        prefix_ends = (roots[:, None] + 1).where(is_real, 0).repeat(1, width)
        blank = self._step(prefix_ends, prefix_ends, prefix_ends, prefix_ends, prefix_ends)
        return Levels(blank, rotary, positions, slots)

    def _slots(self, entries: Tensor, is_real: Tensor) -> Tensor:
        entries = entries.where(is_real, 0)
        pages = self.page_table.gather(1, entries // self.page_size)
        return (pages * self.page_size + entries % self.page_size).where(is_real, self.spare_slot)

    def _step(
        self, tokens: Tensor, rotary: Tensor, positions: Tensor, slots: Tensor, prefix_ends: Tensor
    ) -> Step:
        """Each is `[batch, rows of a sequence]`."""
        batch, rows = tokens.shape
        return Step(
            tokens=tokens.flatten(),
            rotary_positions=rotary.flatten().expand(3, -1),
            logical_positions=positions.flatten(),
            slots=slots.flatten(),
            owners=self._arange(batch * rows) // rows,
            prefix_ends=prefix_ends.flatten(),
            branch_slots=slots.new_empty(batch * rows, 0),
            page_table=self.page_table,
            adapters=slots.new_zeros(batch),
            page_size=self.page_size,
            prefix_start=self.prefix_start,
            chains=(),
        )

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.page_table.device)


class Levels:
    """The steps of a tree's levels, in turn. The search gives their tokens and branches."""

    def __init__(self, blank: Step, rotary: Tensor, positions: Tensor, slots: Tensor) -> None:
        """The tensors are `[levels, batch, width]`."""
        self._blank = blank
        self._levels = zip(rotary, positions, slots, strict=True)
        self._branches: Tensor | None = None  # [batch, width, depth], of the last level

    def next_step(self, tokens: Tensor, above: Tensor) -> Step:
        """Both are `[batch, width]`. `above` has each node's parent in the last level."""
        rotary, positions, slots = next(self._levels)
        branches = slots[..., None]
        if self._branches is not None:
            parents = above[..., None].expand_as(self._branches)
            branches = torch.cat([self._branches.gather(1, parents), branches], dim=2)
        self._branches = branches
        return replace(
            self._blank,
            tokens=tokens.flatten(),
            rotary_positions=rotary.flatten().expand(3, -1),
            logical_positions=positions.flatten(),
            slots=slots.flatten(),
            branch_slots=branches.flatten(0, 1),
        )
