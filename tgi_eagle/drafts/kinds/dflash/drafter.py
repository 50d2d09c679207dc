"""Serves a DFlash draft.

The context's entry i is stored at logical position i. A block's own keys and values go into the
slots from its anchor on, until the context gets there.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
from tgi_eagle.drafts.kinds.network_drafter import CachedDrafter, Guess, guess_by_depth
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.tree_search import Paths


class DFlashDrafter(CachedDrafter):
    is_parallel = True

    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        self._config = config = cast(DFlashConfig, draft.config)
        super().__init__(draft, target, config.guesses, paths)
        tensors = draft.tensors_with_head(target)
        self._network = DFlashNetwork(config, tensors, target.decoder, self._backend, quantize)
        self._masks = [config.mask_token_id] * (config.block_size - 1)
        self._create_cache(config.cache_shape)

    def lookahead(self, nodes: int) -> int:
        return len(self._masks)

    def extend(self, committed: Sequence[Committed]) -> None:
        builder = StepBuilder()
        for sequence, start, aux in committed:
            tokens = sequence.tokens[start : start + len(aux)]
            builder.add_chain(sequence.table, linear_layout, start, tokens)
        states = torch.cat([item.aux for item in committed])
        self._network.store(builder.build(self._backend.upload), self._cache, states)

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        builder, depths = StepBuilder(), [self._depth(budget) for budget in budgets]
        guessing_rows: list[int] = []
        for (sequence, *_), depth in zip(budgets, depths, strict=True):
            first = len(builder) + self._config.first_guess
            guessing_rows += range(first, first + depth)
            block = [sequence.tokens[-1], *self._masks]
            builder.add_chain(sequence.table, linear_layout, len(sequence.tokens) - 1, block)
        step, rows = builder.build(self._backend.upload), self._backend.indices(guessing_rows)
        logits = self._network.run_blocks(step, self._cache, rows).cpu()
        blocks = zip(budgets, logits.split(depths), strict=True)
        return Proposal.from_trees(
            [self._block_tree(budget, self._guess(budget.sequence, own)) for budget, own in blocks]
        )

    def _guess(self, sequence: SequenceData, logits: Tensor) -> Guess:
        """From its block's logits `[depth, draft vocab]`."""
        return guess_by_depth(logits)
