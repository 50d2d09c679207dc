"""The drafters that read only the target's newest state: Medusa and the MLP speculator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_eagle.drafts.config import MedusaConfig, MlpConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.growing import GrowingDrafter, Growth, frontier_tokens
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.drafts.mlp import MlpNetwork
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, DraftOutput
from tgi_eagle.speculate.tree_search import Paths


class MedusaDrafter(GrowingDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = draft.config
        assert isinstance(config, MedusaConfig)
        super().__init__(draft, target, config.heads, paths, quantize)
        loader = DraftLoader(draft.tensors_with_head(target), self._backend, quantize=quantize)
        self._heads = ResidualHeads(loader, config.heads, config.head_layers)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        return self._descend([], self._read(_newest_states(committed)), 0)

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        return DraftOutput(parents, self._heads(parents, depth))


class MlpDrafter(GrowingDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = draft.config
        assert isinstance(config, MlpConfig)
        super().__init__(draft, target, config.stages, paths, quantize)
        self._network = MlpNetwork(config, draft.tensors, self._backend, quantize)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        tokens = [sequence.tokens[start + len(aux)] for sequence, start, aux in committed]
        return self._network(
            self._read(_newest_states(committed)), self._backend.indices(tokens), 0
        )

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        return self._network(parents, self._backend.indices(frontier_tokens(growths)), depth)


def _newest_states(committed: Sequence[Committed]) -> Tensor:
    return torch.stack([item.aux[-1] for item in committed])
