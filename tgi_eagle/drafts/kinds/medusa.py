"""Medusa: each head guesses one token further ahead, from the target's newest state."""

from collections.abc import Sequence
from typing import Literal, cast

from torch import Tensor

from tgi_eagle.drafts.config import HEAD, DraftConfig, Few, Shapes, residual_head_shapes
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.growing import GrowingDrafter, Growth
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, DraftOutput
from tgi_eagle.speculate.tree_search import Paths


class MedusaConfig(DraftConfig):
    kind: Literal["medusa"]
    heads: Few
    head_layers: Few

    def tensor_shapes(self) -> Shapes:
        return residual_head_shapes(
            self.heads, self.head_layers, self.target_hidden_size, bias=True
        )

    def optional_shapes(self) -> Shapes:
        names = [HEAD, *(f"heads.{head}.{HEAD}" for head in range(self.heads))]
        return dict.fromkeys(names, (self.draft_vocab_size, self.target_hidden_size))


class MedusaDrafter(GrowingDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = cast(MedusaConfig, draft.config)
        super().__init__(draft, target, config.heads, paths)
        loader = DraftLoader(draft.tensors_with_head(target), self._backend, quantize=quantize)
        self._heads = ResidualHeads(loader, config.heads, config.head_layers)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        return self._descend([], self._newest_states(committed), 0)

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        return DraftOutput(parents, self._heads(parents, depth))


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(MedusaConfig, draft.config)
    loader = DraftLoader(draft.tensors, batch.backend)
    heads = ResidualHeads(loader, config.heads, config.head_layers)
    return ((head, heads(batch.final_states, head)) for head in range(config.heads))


KIND = DraftKind(MedusaConfig, MedusaDrafter, _predict)
