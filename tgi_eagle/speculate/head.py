"""SpeculativeHead: the target's output head and the drafter, behind one guard."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.device_trees import DeviceTree
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.planner import MAX_DRAFTED, TreePlanner

logger = logging.getLogger(__name__)

_FAILURES_TO_GIVE_UP = 3  # with no tree proposed in between
_LONGEST_REST = 64  # tokens


@dataclass
class _Backlog:
    """The aux states that the drafter has yet to see, and their logical positions."""

    start: int
    end: int
    states: list[Tensor] = field(default_factory=list)

    def __len__(self) -> int:
        return self.end - self.start


class SpeculativeHead:
    """A draft can only cost speed: when it fails, its sequences go on with trees of one node."""

    def __init__(
        self, target: Target, drafter: Drafter | None, planner: TreePlanner | None
    ) -> None:
        self.drafter = drafter
        self.planner = planner  # without one, every tree is as large as allowed
        self.rows_per_pass = _LONGEST_REST  # of catching up, unless one sequence alone has more
        self.failures = 0
        self._failures_in_a_row = 0
        self._decoder = target.decoder
        self._backlogs: WeakKeyDictionary[SequenceData, _Backlog] = WeakKeyDictionary()

    @property
    def is_active(self) -> bool:
        return self.drafter is not None or self.planner is not None

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return () if self.drafter is None else self.drafter.aux_layer_ids

    def lookahead(self, nodes: int) -> int:
        """The slots after the root that drafting and verifying a tree of this size may write."""
        drafted = nodes if self.planner is None else min(nodes, MAX_DRAFTED)
        return nodes if self.drafter is None else max(nodes, self.drafter.lookahead(drafted))

    def logits(self, hidden: Tensor) -> Tensor:
        """The target's logits `[rows, vocab_size]`."""
        return self._decoder.logits(hidden)

    def extend(self, committed: Sequence[Committed]) -> None:
        """The drafter gets a prompt's at once, since its pages are wanted by others.

        It gets an answer's when it is next asked, so that a resting draft costs few passes.
        """
        if self.drafter is None:
            return
        prompts: list[SequenceData] = []
        answers: list[SequenceData] = []
        for sequence, start, aux in committed:
            backlog = self._backlogs.get(sequence)
            if backlog is None or backlog.end != start:  # or it has lost its pages since
                backlog = self._backlogs[sequence] = _Backlog(start, start)
            backlog.states.append(aux)
            backlog.end += aux.shape[0]
            (prompts if start < len(sequence.prompt.tokens) else answers).append(sequence)
        if any(len(self._backlogs[sequence]) >= _LONGEST_REST for sequence in answers):
            self.draft_extend(answers)
        self.draft_extend(prompts)

    def uncached(self, sequence: SequenceData) -> int:
        """How many of its committed tokens still lack their entries in the drafter's cache."""
        has_cache = self.drafter is not None and self.drafter.slot_bytes > 0
        return len(self._backlogs.get(sequence, ())) if has_cache else 0

    def propose(self, budgets: Sequence[TreeBudget], rows: int) -> list[Tree]:
        """`rows` is the size that the step would have with no tree."""
        trees: dict[SequenceData, Tree] = {}
        if wanted := [budget for budget in budgets if budget.nodes]:
            if self.planner is None:
                trees = dict(zip((b.sequence for b in wanted), self._draft(wanted), strict=True))
            else:
                trees = self.planner.plan(budgets, rows, self._draft if self.drafter else None)
        return [trees.get(b.sequence) or Tree(b.sequence.tokens[-1]) for b in budgets]

    def record_step(self, trees: Iterable[Tree], seconds: float | None) -> None:
        """Call it when a step's tokens are out, with its time if it ran no prompt."""
        if on_device := [tree for tree in trees if isinstance(tree, DeviceTree)]:
            if any(tree.has_failed for tree in on_device):
                self._note_failure(ArithmeticError("the draft's logits are not finite"))
            else:
                self._failures_in_a_row = 0
        if self.planner is not None:
            self.planner.learn(seconds)

    def draft_extend(self, sequences: Iterable[SequenceData]) -> None:
        """Shows the drafter what it has yet to see of these."""
        committed: list[Committed] = []
        rows = 0
        for sequence in sequences:
            backlog = self._backlogs.pop(sequence, None)
            if backlog is None or sequence.draft.is_stale:
                continue
            if rows + len(backlog) > self.rows_per_pass:
                self._run_extend(committed)
                committed, rows = [], 0
            states = backlog.states
            aux = states[0] if len(states) == 1 else torch.cat(states)
            committed.append(Committed(sequence, backlog.start, aux))
            rows += len(backlog)
        self._run_extend(committed)

    def _run_extend(self, committed: list[Committed]) -> None:
        if self.drafter is None or not committed:
            return
        try:
            self.drafter.extend(committed)
        except Exception as error:
            for item in committed:
                item.sequence.draft.is_stale = True
            self._note_failure(error)

    def _draft(self, budgets: Sequence[TreeBudget]) -> list[Tree]:
        self.draft_extend(budget.sequence for budget in budgets)
        trees: dict[SequenceData, Tree] = {}
        if self.drafter is not None and (
            able := [b for b in budgets if not b.sequence.draft.is_stale]
        ):
            try:
                proposed = zip(able, self.drafter.propose(able), strict=True)
                trees = {budget.sequence: self._checked(tree, budget) for budget, tree in proposed}
                if not any(isinstance(tree, DeviceTree) for tree in trees.values()):
                    self._failures_in_a_row = 0
            except Exception as error:
                self._note_failure(error)
        return [trees.get(b.sequence) or Tree(b.sequence.tokens[-1]) for b in budgets]

    def _checked(self, tree: Tree, budget: TreeBudget) -> Tree:
        if tree.tokens[ROOT] != budget.sequence.tokens[-1] or len(tree) > 1 + budget.nodes:
            raise ValueError("the draft's tree has the wrong root or too many nodes")
        if not 0 <= min(tree.tokens) <= max(tree.tokens) < self._decoder.spec.vocab_size:
            raise ValueError("the draft proposed a token outside the vocabulary")
        return tree

    def _note_failure(self, error: Exception) -> None:
        logger.error("The draft failed, so this step is plain", exc_info=error)
        self.failures += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row == _FAILURES_TO_GIVE_UP:
            logger.error("The draft failed %d times in a row and is now off", _FAILURES_TO_GIVE_UP)
            self.drafter = None
