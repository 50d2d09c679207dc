"""A draft whose every guess the test dictates."""

from dataclasses import replace

from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.proposal import Proposal


class ScriptedDrafter(Drafter):
    """Knows the answers, and is right for exactly as many tokens as `depths` says, step by step.

    Each right token has a wrong elder sibling, so accepted paths leave the first branch.
    """

    aux_layer_ids = (1,)

    def __init__(self, plain_sequences, depths, is_async=False):
        self._answers = {id(s.request.prompt): s.tokens for s in plain_sequences}
        self._depths = iter(depths)
        self._is_async = is_async

    def propose(self, budgets):
        trees = [self._tree(budget.sequence, budget.nodes) for budget in budgets]
        return replace(Proposal.from_trees(trees), is_async=self._is_async)

    def _tree(self, sequence, nodes):
        future = self._answers[id(sequence.prompt)][len(sequence.tokens) :]
        depth = next(self._depths)
        tree, parent = Tree(sequence.tokens[-1]), ROOT
        for level, token in enumerate(future[: min(depth + 1, nodes // 2)]):
            tree.add(parent, token - 1 if token else 1)
            if level < depth:
                parent = tree.add(parent, token)
        return tree
