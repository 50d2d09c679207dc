"""SpeculativeHead: the target's output head and the drafter, behind one guard."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.core.tree import Tree
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.breaker import CircuitBreaker
from tgi_eagle.speculate.costs import DraftPass
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.planner import TreePlanner
from tgi_eagle.speculate.proposal import Node, Proposal, build_tree
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree

logger = logging.getLogger(__name__)


class SpeculativeHead:
    """A draft can only cost speed: a sequence for which it fails goes on without it."""

    def __init__(
        self, target: Target, drafter: Drafter | None, planner: TreePlanner | None
    ) -> None:
        self.drafter = drafter
        self.planner = planner  # without one, every tree is as large as allowed
        # Of catching up, unless one sequence alone has more.
        self.rows_per_pass = tuning.MAX_PENDING_TOKENS
        self._decoder = target.decoder
        self._breaker = CircuitBreaker()
        # Of the step under way, on a GPU.
        self._read_back: dict[SequenceData, Tree] = {}
        self._passes: list[DraftPass] = []

    @property
    def is_active(self) -> bool:
        return self.drafter is not None or self.planner is not None

    @property
    def is_drafting(self) -> bool:
        """Whether there is a drafter, and failures have not paused it."""
        return self.drafter is not None and not self._breaker.is_paused

    @property
    def failures(self) -> int:
        return self._breaker.failures

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return () if self.drafter is None else self.drafter.aux_layer_ids

    def follow(self, previous: "SpeculativeHead") -> None:
        """At a swap. The count of failures goes on, but they do not pause this drafter."""
        self.rows_per_pass = previous.rows_per_pass
        self._breaker = CircuitBreaker(previous.failures)

    def lookahead(self, nodes: int) -> int:
        """The slots after the root that drafting and verifying a tree of this size may write."""
        drafted = nodes if self.planner is None else min(nodes, tuning.MAX_DRAFTED)
        return nodes if self.drafter is None else max(nodes, self.drafter.lookahead(drafted))

    def logits(self, hidden: Tensor) -> Tensor:
        """The target's logits `[rows, vocab_size]`."""
        return self._decoder.logits(hidden)

    def propose(self, budgets: Sequence[TreeBudget], rows: int) -> StepTrees:
        """`rows` is the size that the step would have with no tree."""
        wanted = [budget for budget in budgets if budget.nodes]
        draft = self._draft if self.is_drafting else None
        if wanted and self.planner is not None:
            return self.planner.plan(budgets, rows, draft)
        return draft(wanted) if wanted and draft else StepTrees()

    def check_unread(self, trees: StepTrees, values: NDArray[Any]) -> None:
        """`values` `[3, nodes]` are the proposal's. A faulty tree's sequence is marked stale."""
        nodes = {
            sequence: values[:, unread.first : unread.first + unread.drafted].T.tolist()
            for sequence, unread in trees.unread.items()
        }
        self._read_back = self._checked_trees(nodes)

    def settle_ahead(self, sequence: SequenceData, tokens: int) -> bool:
        """Takes the count of a step's committed tokens. True if the drafter has them already."""
        return False

    def give_up(self, sequences: Iterable[SequenceData], error: Exception) -> None:
        """Their aux states are lost, so they go on without the draft."""
        for sequence in sequences:
            self._breaker.record_failure(sequence, error)

    def record_step(self, seconds: float | None) -> None:
        """Call it when a step's tokens are out, with its time if it ran no prompt."""
        if self.planner is not None:
            self.planner.learn(seconds, self._read_back, self._passes)
        self._read_back = {}
        self._breaker.end_step()

    def extend(self, committed: Sequence[Committed]) -> None:
        """The drafter gets a prompt's aux states at once, since others may want its pages.

        It gets an answer's when it is next asked, so that an idle draft costs few passes.
        """
        prompts: list[SequenceData] = []
        answers: list[SequenceData] = []
        for sequence, start, aux in committed:
            state = sequence.draft
            if self.drafter is None or state.is_stale:
                continue
            first = state.pending.start if state.pending else start
            state.pending = range(first, start + aux.shape[0])
            state.pending_aux.append(aux)
            state.awaits_aux = False
            (prompts if start < len(sequence.prompt.tokens) else answers).append(sequence)
        if any(len(each.draft.pending) >= tuning.MAX_PENDING_TOKENS for each in answers):
            self._catch_up(answers)
        self._catch_up(prompts)

    def uncached(self, sequence: SequenceData) -> int:
        """How many of its committed tokens still lack their entries in the drafter's KV cache."""
        has_cache = self.drafter is not None and self.drafter.slot_bytes > 0
        return len(sequence.draft.pending) if has_cache else 0

    def draft_extend(self, sequences: Iterable[SequenceData]) -> None:
        """Shows the drafter what it has yet to see of these."""
        committed: list[Committed] = []
        rows = 0
        for sequence in sequences:
            if not (tokens := len(sequence.draft.pending)):
                continue
            if rows + tokens > self.rows_per_pass:
                self._guarded_extend(committed)
                committed, rows = [], 0
            committed.append(Committed.pending_of(sequence))
            sequence.draft.clear_pending()
            rows += tokens
        self._guarded_extend(committed)

    def _catch_up(self, sequences: Iterable[SequenceData]) -> None:
        self.draft_extend(sequences)

    def _guarded_extend(self, committed: list[Committed]) -> None:
        if self.drafter is None or not committed:
            return
        try:
            self.drafter.extend(committed)
            return
        except Exception as error:
            self._record_error([item.sequence for item in committed], error)
        if len(committed) > 1:
            for item in committed:
                self._guarded_extend([item])

    def _draft(self, budgets: Sequence[TreeBudget]) -> StepTrees:
        budgets = [budget for budget in budgets if not budget.sequence.draft.awaits_aux]
        self.draft_extend(budget.sequence for budget in budgets)
        return self._proposed_trees(budgets)

    def _proposed_trees(self, budgets: Sequence[TreeBudget]) -> StepTrees:
        proposal = self._guarded_propose([b for b in budgets if not b.sequence.draft.is_stale])
        if proposal is None:
            return StepTrees()
        budgets = [budget for budget in budgets if not budget.sequence.draft.is_stale]
        if not (proposal.is_async and self._decoder.backend.is_async):
            nodes = zip((budget.sequence for budget in budgets), proposal.read(), strict=True)
            return StepTrees(self._checked_trees(dict(nodes)))
        unread, first = {}, 0
        for budget, count in zip(budgets, proposal.counts, strict=True):
            if count:
                unread[budget.sequence] = UnreadTree(first, count, min(count, budget.nodes))
            first += count
        return StepTrees(unread=unread, proposal=proposal)

    def _guarded_propose(self, budgets: list[TreeBudget]) -> Proposal | None:
        """It leaves out the sequences for which the drafter fails, and marks them stale."""
        if not budgets:
            return None
        try:
            return self._ask_drafter(budgets)
        except Exception as error:
            self._record_error([budget.sequence for budget in budgets], error)
        if len(budgets) == 1:
            return None
        parts = [part.copy() for budget in budgets if (part := self._guarded_propose([budget]))]
        return Proposal.concat(parts) if parts else None

    def _ask_drafter(self, budgets: Sequence[TreeBudget]) -> Proposal:
        assert self.drafter is not None
        proposal = self.drafter.propose(budgets)
        _check_shapes(proposal, budgets)
        return proposal

    def _record_error(self, sequences: list[SequenceData], error: Exception) -> None:
        if len(sequences) == 1:
            self._breaker.record_failure(sequences[0], error)
        else:
            logger.warning("The draft failed for a batch, and tries each request alone: %r", error)

    def _checked_trees(self, proposed: dict[SequenceData, list[Node]]) -> dict[SequenceData, Tree]:
        trees = {}
        for sequence, nodes in proposed.items():
            try:
                tree = build_tree(sequence.tokens[-1], nodes, self._decoder.spec.vocab_size)
            except (ArithmeticError, ValueError) as error:
                self._breaker.record_failure(sequence, error)
            else:
                self._breaker.record_tree()
                trees[sequence] = tree
        return trees


def _check_shapes(proposal: Proposal, budgets: Sequence[TreeBudget]) -> None:
    for nodes, budget in zip(proposal.counts, budgets, strict=True):
        if not 0 <= nodes <= budget.nodes:
            raise ValueError(f"a tree has {nodes} nodes, and `budget.nodes` is {budget.nodes}")
    shape = (sum(proposal.counts),)
    if any(tensor.shape != shape for tensor in proposal.tensors):
        raise ValueError("the draft's tensors do not hold as many nodes as it counts")
    if proposal.tokens.dtype != torch.int64 or proposal.parents.dtype != torch.int64:
        raise ValueError("the draft's tokens and parents must be int64")
