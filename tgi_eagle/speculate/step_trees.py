"""The trees of one step, and their rows in it, whether or not the host has read them yet.

The host lays an unread tree out as a fan of the same size. The device then fills in the tokens,
the depths and the branches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.step import Step
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import SequenceData
from tgi_eagle.speculate.proposal import Proposal


@dataclass(frozen=True)
class StepTrees:
    """A sequence that is in neither mapping has only its root."""

    on_host: dict[SequenceData, Tree] = field(default_factory=dict)
    unread: dict[SequenceData, int] = field(default_factory=dict)  # their nodes, in order
    proposal: Proposal | None = None  # of the unread ones

    @property
    def tensors_to_read(self) -> tuple[Tensor, ...]:
        return () if self.proposal is None else self.proposal.tensors

    def layout(self, sequence: SequenceData) -> Tree:
        """What a `StepBuilder` should add below the sequence's root, before `complete`."""
        return self.on_host.get(sequence) or _fan(self.unread.get(sequence, 0))

    def complete(
        self, step: Step, root_rows: Mapping[SequenceData, int], backend: Backend, vocab_size: int
    ) -> Step:
        """Puts the unread trees in place of their fans."""
        if self.proposal is None:
            return step
        places = [
            (root_rows[sequence], root_rows[sequence] + node)
            for sequence, count in self.unread.items()
            for node in range(1, count + 1)
        ]
        roots = backend.indices([root for root, _ in places])  # [nodes]
        rows = backend.indices([row for _, row in places])  # [nodes]
        # They are checked only once they are read, so until then they must index nothing amiss.
        tokens = self.proposal.tokens.clamp(0, vocab_size - 1)
        parent_rows = (roots + self.proposal.parents).clamp(roots, rows - 1)

        row_above = torch.arange(len(step.tokens), device=rows.device)  # a root's is its own
        row_above = row_above.index_copy(0, rows, parent_rows)
        upward = [rows]
        for _ in range(1, min(max(self.unread.values()), tuning.MAX_DEVICE_LEVELS)):
            upward.append(row_above[upward[-1]])
        ancestors = torch.stack(upward, dim=1)  # [nodes, levels], each node itself first
        deeper = (ancestors != roots[:, None]).sum(1) - 1  # [nodes], than in the fan

        width = max(tuning.MAX_DEVICE_LEVELS, step.branch_slots.shape[1])
        downward = (deeper[:, None] - torch.arange(width, device=rows.device)).clamp(min=0)
        branches = step.slots[ancestors.gather(1, downward)]  # [nodes, width]
        branch_slots = functional.pad(step.branch_slots, (0, width - step.branch_slots.shape[1]))
        return replace(
            step,
            tokens=step.tokens.index_copy(0, rows, tokens),
            logical_positions=step.logical_positions.index_add(0, rows, deeper),
            rotary_positions=step.rotary_positions.index_add(1, rows, deeper.expand(3, -1)),
            branch_slots=branch_slots.index_copy(0, rows, branches),
        )


@cache
def _fan(nodes: int) -> Tree:
    fan = Tree(0)
    for _ in range(nodes):
        fan.add(ROOT, 0)
    return fan
