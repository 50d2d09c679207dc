"""SpeculativeHead: the target's output head and the drafter, behind one guard."""

import logging
from collections.abc import Sequence

from torch import Tensor

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.drafter import Committed, Drafter, TreeBudget

logger = logging.getLogger(__name__)

_FAILURES_TO_GIVE_UP = 3  # with no tree proposed in between


class SpeculativeHead:
    """A draft can only cost speed: when it fails, its sequences go on with trees of one node."""

    def __init__(self, target: Target, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.failures = 0
        self._failures_in_a_row = 0
        self._output_head = target.head
        self._vocab_size = target.spec.vocab_size

    @property
    def boundaries(self) -> tuple[int, ...]:
        return () if self.drafter is None else self.drafter.boundaries

    def lookahead(self, nodes: int) -> int:
        """The slots after the root that drafting and verifying a tree of this size may write."""
        return 0 if self.drafter is None else max(nodes, self.drafter.lookahead(nodes))

    def logits(self, hidden: Tensor) -> Tensor:
        """The target's logits `[rows, vocab_size]`."""
        return self._output_head(hidden)

    def extend(self, committed: Sequence[Committed]) -> None:
        committed = [item for item in committed if not item.context.draft_is_stale]
        if self.drafter is None or not committed:
            return
        try:
            self.drafter.extend(committed)
        except Exception:
            for item in committed:
                item.context.draft_is_stale = True
            self._note_failure()

    def propose(self, budgets: Sequence[TreeBudget]) -> list[Tree]:
        trees = {budget.context: Tree(budget.context.tokens[-1]) for budget in budgets}
        wanted = [b for b in budgets if b.nodes and not b.context.draft_is_stale]
        if self.drafter is not None and wanted:
            try:
                proposed = zip(wanted, self.drafter.propose(wanted), strict=True)
                trees |= {budget.context: self._checked(tree, budget) for budget, tree in proposed}
                self._failures_in_a_row = 0
            except Exception:
                self._note_failure()
        return list(trees.values())

    def _checked(self, tree: Tree, budget: TreeBudget) -> Tree:
        if tree.tokens[ROOT] != budget.context.tokens[-1] or len(tree) > 1 + budget.nodes:
            raise ValueError("the draft's tree has the wrong root or too many nodes")
        if not all(0 <= token < self._vocab_size for token in tree.tokens):
            raise ValueError("the draft proposed a token outside the vocabulary")
        return tree

    def _note_failure(self) -> None:
        logger.exception("The draft failed, so this step is plain")
        self.failures += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row == _FAILURES_TO_GIVE_UP:
            logger.error("The draft failed %d times in a row and is now off", _FAILURES_TO_GIVE_UP)
            self.drafter = None
