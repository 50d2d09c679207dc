"""Serves a Medusa draft."""

from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.medusa.config import MedusaConfig
from tgi_eagle.drafts.kinds.network_drafter import Guess, NetworkDrafter
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, TreeBudget
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.tree_search import Paths


class MedusaDrafter(NetworkDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = cast(MedusaConfig, draft.config)
        super().__init__(draft, target, config.heads, paths)
        loader = DraftLoader(draft.tensors_with_head(target), self._backend, quantize=quantize)
        self._heads = ResidualHeads(loader, config.heads, config.head_layers)

    def extend(self, committed: Sequence[Committed]) -> None:
        for item, state in zip(committed, self._newest_states(committed), strict=True):
            item.sequence.draft.own = state

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        states = torch.stack([budget.sequence.draft.own for budget in budgets])

        @cache  # a head runs when the first tree gets that deep, for the whole batch
        def logits(head: int) -> tuple[Tensor, ...]:
            return self._heads(states, head).cpu().unbind()

        def guess(row: int) -> Guess:
            return lambda path: logits(len(path))[row]

        return Proposal.from_trees([self._block_tree(b, guess(i)) for i, b in enumerate(budgets)])
