"""Medusa: each head guesses one token further ahead, from the target's newest state."""

from functools import partial
from typing import cast

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Prediction, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.medusa.config import MedusaConfig
from tgi_eagle.drafts.kinds.medusa.drafter import MedusaDrafter
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths

__all__ = ["KIND", "MedusaConfig"]


def _drafter(draft: Draft, target: Target, paths: Paths | None, quantize: bool) -> Drafter:
    if paths or not target.backend.is_async:
        return MedusaDrafter(draft, target, paths, quantize)
    from tgi_eagle.drafts.kinds.medusa.device_drafter import MedusaDeviceDrafter  # needs Triton

    return MedusaDeviceDrafter(draft, target, None, quantize)


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(MedusaConfig, draft.config)
    loader = DraftLoader(draft.tensors, batch.backend)
    heads = ResidualHeads(loader, config.heads, config.head_layers)
    for head in range(config.heads):
        yield Prediction(head, batch.final_states, partial(heads, head=head))


KIND = DraftKind(MedusaConfig, _drafter, _predict)
