"""The trees of one step, whether or not the host has read them yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate.drafter import SequenceData
from tgi_eagle.speculate.proposal import Proposal


class UnreadTree(NamedTuple):
    """A draft's tree on the device. The host fixes only its size; the device picks the nodes."""

    first: int  # where its nodes begin in the proposal
    drafted: int
    nodes: int  # how many are verified, from the draft's and the chain's together
    chain: Tree | None = None  # lookup's
    calibration: Sequence[float] | None = None  # the factor for each bin of probabilities


@dataclass(frozen=True)
class StepTrees:
    """A sequence that is in neither mapping has only its root."""

    on_host: dict[SequenceData, Tree] = field(default_factory=dict)
    unread: dict[SequenceData, UnreadTree] = field(default_factory=dict)
    proposal: Proposal | None = None  # of the unread ones

    def layout(self, sequence: SequenceData) -> Tree:
        """The sequence's tree or, until that is read, a fan of the same size."""
        if (unread := self.unread.get(sequence)) is not None:
            return _fan(unread.nodes)
        return self.on_host.get(sequence) or _fan(0)


@cache
def _fan(nodes: int) -> Tree:
    fan = Tree(0)
    for _ in range(nodes):
        fan.add(ROOT, 0)
    return fan
