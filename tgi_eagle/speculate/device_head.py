"""The SpeculativeHead on a GPU, which drafts for the next step while the host ends this one.

The draft's graph is launched straight after the target's, and finds the accepted path by itself.
That is only a guess at what the host will do, and the host remains the one that accepts.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.costs import DraftPass
from tgi_eagle.speculate.device_drafter import DeviceDrafter, VerifiedRows
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.head import SpeculativeHead
from tgi_eagle.speculate.planner import TreePlanner
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree

logger = logging.getLogger(__name__)


class _Ahead(NamedTuple):
    size: DraftPass
    proposal: Proposal
    newest_rows: int  # a longer path was cut short
    extended: set[SequenceData]
    trees: dict[SequenceData, int]  # each one's number in the proposal


class DeviceHead(SpeculativeHead):
    drafter: DeviceDrafter

    def __init__(self, target: Target, drafter: DeviceDrafter, planner: TreePlanner | None) -> None:
        super().__init__(target, drafter, planner)
        self._nodes = 0  # that the step under way has asked for, and so the next probably will
        self._ahead: _Ahead | None = None

    def propose(self, budgets: Sequence[TreeBudget], rows: int) -> StepTrees:
        self._nodes = 0
        self._passes = [] if self._ahead is None else [self._ahead.size]
        try:
            return super().propose(budgets, rows)
        finally:
            self._ahead = None

    def draft_ahead(self, verified: VerifiedRows) -> None:
        """Every token that the device has chosen in these rows must be final."""
        trees = [tree for tree in verified.trees if not tree.sequence.draft.is_stale]
        if not self._nodes or not any(tree.may_grow for tree in trees):
            return
        self.draft_extend(tree.sequence for tree in trees)
        try:
            proposal = self.drafter.propose_ahead(verified._replace(trees=trees), self._nodes)
        except Exception as error:  # the next step asks again, and finds out whose fault it is
            logger.warning("The draft failed to run ahead: %r", error)
            return
        self._ahead = _Ahead(
            DraftPass(len(trees), self._nodes),
            proposal,
            self.drafter.newest_rows(len(trees), self._nodes),
            extended={tree.sequence for tree in trees},
            trees={tree.sequence: index for index, tree in enumerate(trees) if tree.may_grow},
        )

    def settle_ahead(self, sequence: SequenceData, tokens: int) -> bool:
        ahead = self._ahead
        if ahead is None or sequence not in ahead.extended:
            return False
        if tokens > ahead.newest_rows:
            ahead.trees.pop(sequence, None)
        return tokens <= ahead.newest_rows

    def _catch_up(self, sequences: Iterable[SequenceData]) -> None:
        """Leaves each one's newest token pending, since a proposal starts from it."""
        newest = []
        for sequence in (sequences := list(sequences)):
            state = sequence.draft
            if state.pending and state.pending.stop == len(sequence.tokens) - 1:
                last = state.pending_aux.pop()
                newest.append((state, state.pending[-1:], last[-1:].clone()))
                state.pending = state.pending[:-1]
                state.pending_aux.append(last[:-1])
        self.draft_extend(sequences)
        for state, position, aux in newest:
            if not state.is_stale:
                state.pending, state.pending_aux = position, [aux]

    def _draft(self, budgets: Sequence[TreeBudget]) -> StepTrees:
        budgets = [budget for budget in budgets if not budget.sequence.draft.is_stale]
        self._nodes = max((budget.nodes for budget in budgets), default=0)
        ahead = self._ahead
        if ahead and (ready := [budget for budget in budgets if budget.sequence in ahead.trees]):
            size = ahead.proposal.counts[0]
            unread = {
                sequence: UnreadTree(size * ahead.trees[sequence], size, min(size, nodes))
                for sequence, nodes, _, _ in ready
            }
            return StepTrees(unread=unread, proposal=ahead.proposal)

        if not (budgets := [budget for budget in budgets if budget.sequence.draft.pending]):
            return StepTrees()
        most = self.drafter.newest_rows(len(budgets), self._nodes)
        self._catch_up(b.sequence for b in budgets if len(b.sequence.draft.pending) > most)
        self._passes.append(DraftPass(len(budgets), self._nodes))
        return self._proposed_trees(budgets)

    def _ask_drafter(self, budgets: Sequence[TreeBudget]) -> Proposal:
        committed = [Committed.pending_of(budget.sequence) for budget in budgets]
        proposal = self.drafter.extend_and_propose(committed, budgets)
        for sequence, _, _ in committed:
            sequence.draft.clear_pending()
        return proposal


def create_head(
    target: Target, drafter: Drafter | None, planner: TreePlanner | None
) -> SpeculativeHead:
    if isinstance(drafter, DeviceDrafter):
        return DeviceHead(target, drafter, planner)
    return SpeculativeHead(target, drafter, planner)
