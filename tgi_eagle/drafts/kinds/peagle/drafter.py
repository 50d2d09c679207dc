"""Serves a P-EAGLE draft."""

from collections.abc import Sequence
from typing import cast

import torch

from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.drafter import extend_entries
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.drafts.kinds.network_drafter import CachedDrafter, guess_by_depth
from tgi_eagle.drafts.kinds.peagle.config import MASK_STATE, PEagleConfig
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, TreeBudget
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.tree_search import Paths


class PEagleDrafter(CachedDrafter):
    """Its entries are stored as EAGLE's are. The newest is written again with each block."""

    is_parallel = True
    prefix_start = 1

    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        self._config = config = cast(PEagleConfig, draft.config)
        super().__init__(draft, target, config.block_size, paths)
        tensors, backend = draft.tensors_with_head(target), self._backend
        self._network = EagleNetwork(config, tensors, target.decoder, backend, quantize)
        self._mask_state = tensors[MASK_STATE][0].to(backend.device, backend.dtype)  # [1, width]
        self._create_cache(config.cache_shape)

    def lookahead(self, nodes: int) -> int:
        return min(nodes, self.max_depth) - 1

    def extend(self, committed: Sequence[Committed]) -> None:
        states = torch.cat([item.aux for item in committed])
        extend_entries(self._network, self._cache, committed, states, with_guesses=False)
        for item in committed:
            item.sequence.draft.own = item.aux[-1:].clone()

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        builder, depths = StepBuilder(self.prefix_start), [self._depth(b) for b in budgets]
        states = []
        for (sequence, *_), depth in zip(budgets, depths, strict=True):
            block = [sequence.tokens[-1]] + [self._config.mask_token_id] * (depth - 1)
            layout = self._config.rotary_layout(sequence.prompt)
            builder.add_chain(sequence.table, layout, len(sequence.tokens) - 1, block)
            states += [sequence.draft.own, self._mask_state.expand(depth - 1, -1)]
        step, network = builder.build(self._backend.upload), self._network
        every_row = self._backend.indices(range(len(builder)))
        output = network.extend(
            step, self._cache, network.embed(step.tokens), torch.cat(states), every_row
        )
        blocks = zip(budgets, output.logits.cpu().split(depths), strict=True)
        return Proposal.from_trees([self._block_tree(b, guess_by_depth(own)) for b, own in blocks])
