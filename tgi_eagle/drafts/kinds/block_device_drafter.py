"""Serves on a GPU a draft that guesses several places at once, so that a level needs no pass."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_eagle.backends.cuda.graphs import Inputs, Outputs
from tgi_eagle.backends.cuda.kernels.block_trees import best_first_trees
from tgi_eagle.drafts.kinds.graphed_drafter import AcceptedPaths, GraphedDrafter, GraphShape
from tgi_eagle.speculate.device_search import HOPELESS, SearchShape
from tgi_eagle.speculate.drafter import Committed, TreeBudget
from tgi_eagle.speculate.proposal import Proposal


class BlockDeviceDrafter(GraphedDrafter):
    """Its trees hold the paths that `best_first_tree` finds on the host."""

    @abstractmethod
    def _block_logits(
        self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths, depth: int
    ) -> Tensor:
        """Takes in the paths, and guesses the tokens after each: `[batch, depth, draft vocab]`."""

    def extend(self, committed: Sequence[Committed]) -> None:
        super().extend(committed)
        for item in committed:
            item.sequence.draft.own = item.aux[-1:].clone()

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        """After `extend`, whose newest token it takes in again."""
        newest = [Committed(each, len(each.tokens) - 2, each.draft.own) for each, *_ in budgets]
        return self.extend_and_propose(newest, budgets)

    def _search_shape(self, nodes: int) -> SearchShape:
        return SearchShape.exact(nodes, len(self._token_list), self.max_depth)

    def _extend_and_grow(self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths) -> Outputs:
        search = self._search_shape(shape.nodes)
        logits = self._block_logits(shape, inputs, paths, search.levels)
        return self._trees(search, inputs, paths, logits)

    def _trees(
        self, search: SearchShape, inputs: Inputs, paths: AcceptedPaths, logits: Tensor
    ) -> Outputs:
        """For guesses that do not depend on the tokens before them, so one call ranks them all."""
        batch, depth, _ = logits.shape
        roots = inputs["positions"] + paths.lengths
        positions = (roots[:, None] + torch.arange(depth, device=roots.device)).flatten()
        noises = {n: inputs[n].repeat_interleave(depth) for n in ("seed_keys", "temperatures")}
        ranked = self._rank(logits.flatten(0, 1), noises, positions, 1, search.children)
        logprobs, tokens = (each.view(batch, depth, -1) for each in ranked)
        return best_first_trees(logprobs, tokens, search.nodes, HOPELESS)
