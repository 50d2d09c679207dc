"""A draft whose every guess the test dictates."""

from tgi_eagle.core.tree import ROOT, Tree


class ScriptedDrafter:
    """Knows the answers, and is right for exactly as many tokens as `depths` says, step by step.

    Each right token has a wrong elder sibling, so accepted paths leave the first branch.
    """

    aux_layer_ids = (1,)
    slot_bytes = 0

    def __init__(self, plain_sequences, depths):
        self._answers = {id(s.request.prompt): s.tokens for s in plain_sequences}
        self._depths = iter(depths)

    def allocate(self, slots):
        pass

    def lookahead(self, nodes):
        return 0

    def extend(self, committed):
        pass

    def propose(self, budgets):
        return [self._tree(budget.sequence, budget.nodes) for budget in budgets]

    def _tree(self, sequence, nodes):
        future = self._answers[id(sequence.prompt)][len(sequence.tokens) :]
        depth = next(self._depths)
        tree, parent = Tree(sequence.tokens[-1]), ROOT
        for level, token in enumerate(future[: min(depth + 1, nodes // 2)]):
            tree.add(parent, token - 1 if token else 1)
            if level < depth:
                parent = tree.add(parent, token)
        return tree
