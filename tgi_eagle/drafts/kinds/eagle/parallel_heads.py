"""Serves an EAGLE draft whose parallel heads take over after a few passes."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.growing import Growth
from tgi_eagle.speculate.block_tree import token_path
from tgi_eagle.speculate.calibration import TokenPath
from tgi_eagle.speculate.drafter import TreeBudget
from tgi_eagle.speculate.proposal import Proposal


class ParallelHeadsDrafter(EagleDrafter):
    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        passes = self._config.passes_before_heads
        growths = self._grow([b._replace(depth=min(b.depth, passes)) for b in budgets])
        return Proposal.from_trees(list(map(self._with_heads, budgets, growths)))

    def _with_heads(self, budget: TreeBudget, growth: Growth) -> Tree:
        """The heads guess on from each node of the last pass."""
        if growth.has_failed:
            return growth.result()
        passes, expanded = self._config.passes_before_heads, growth.search.expanded
        outputs = {token_path(expanded, node): each for node, each in enumerate(growth.guesses)}

        @cache
        def guess_ahead(origin: TokenPath, head: int) -> Tensor:
            return self._network.guess_ahead(outputs[origin].state[None], head)[0]

        def guess(path: TokenPath) -> Tensor | None:
            if len(path) >= passes:
                return guess_ahead(path[: passes - 1], len(path) - passes)
            return outputs[path].logits if path in outputs else None

        return self._block_tree(budget, guess)
