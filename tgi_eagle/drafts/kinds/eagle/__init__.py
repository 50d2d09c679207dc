"""EAGLE-1, 2 and 3."""

from typing import cast

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.loading.target import Target


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(EagleConfig, draft.config)
    return batch.unroll(EagleNetwork(config, draft.tensors, target.decoder, batch.backend))


KIND = DraftKind(EagleConfig, EagleDrafter, _predict, unrolls=True)
