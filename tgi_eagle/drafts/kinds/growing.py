"""Growing trees a level at a time, for a network that needs a pass for each."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.kinds.network_drafter import NetworkDrafter
from tgi_eagle.speculate.drafter import Committed, DraftOutput, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import Proposal, faulty_tree
from tgi_eagle.speculate.tree_search import Children, FixedSearch, Search, TreeSearch


@dataclass
class Growth:
    sequence: SequenceData
    search: Search
    guesses: list[DraftOutput]  # one row for each node of `search.expanded` that has run
    has_failed: bool = False

    def result(self) -> Tree:
        return faulty_tree(self.sequence.tokens[-1]) if self.has_failed else self.search.result()


class GrowingDrafter(NetworkDrafter):
    @abstractmethod
    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        """One row for each item: the guess at what follows its last token."""

    @abstractmethod
    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        """One row for each frontier node, from its parent's state. All are at this depth."""

    def extend(self, committed: Sequence[Committed]) -> None:
        for item, guess in zip(committed, _rows(self._draft_extend(committed)), strict=True):
            item.sequence.draft.root = guess

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        return Proposal.from_trees([growth.result() for growth in self._grow(budgets)])

    def _grow(self, budgets: Sequence[TreeBudget]) -> list[Growth]:
        growths = [Growth(b.sequence, self._search(b), [root_output(b.sequence)]) for b in budgets]
        growing, depth = growths, 0
        while growing:
            if depth:
                self._run_frontiers(growing, depth)
            for growth in growing:
                try:
                    growth.search.offer([self._children(growth, n) for n in growth.search.frontier])
                except ArithmeticError:
                    growth.has_failed = True
            growing = [each for each in growing if each.search.frontier and not each.has_failed]
            depth += 1
        return growths

    def _search(self, budget: TreeBudget) -> Search:
        root, depth = budget.sequence.tokens[-1], min(budget.depth, self.max_depth)
        if self._paths is None:
            return TreeSearch(root, budget.nodes, depth, budget.floor)
        return FixedSearch(root, self._paths[: budget.nodes], depth)

    def _run_frontiers(self, growths: list[Growth], depth: int) -> None:
        parents = [
            growth.guesses[growth.search.expanded.parents[node]].state
            for growth in growths
            for node in growth.search.frontier
        ]
        level = self._descend(growths, torch.stack(parents), depth)
        if not level.logits.is_cpu:  # one wait for the level, and not one for each node
            level = level._replace(logits=level.logits.cpu())
        guesses = iter(_rows(level))
        for growth in growths:
            growth.guesses += [next(guesses) for _ in growth.search.frontier]

    def _children(self, growth: Growth, node: int) -> Children:
        search, logits = growth.search, growth.guesses[node].logits
        return self._ranked(growth.sequence, logits, search.expanded.depth(node), search.width)


def root_output(sequence: SequenceData) -> DraftOutput:
    assert sequence.draft.root is not None, "`extend` comes first"
    return sequence.draft.root


def frontier_tokens(growths: list[Growth]) -> list[int]:
    return [g.search.expanded.tokens[node] for g in growths for node in g.search.frontier]


def _rows(guess: DraftOutput) -> list[DraftOutput]:
    return [
        DraftOutput(*row) for row in zip(guess.state.unbind(), guess.logits.unbind(), strict=True)
    ]
