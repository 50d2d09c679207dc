"""EAGLE-1, 2 and 3."""

from typing import cast

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.drafts.kinds.eagle.parallel_heads import ParallelHeadsDrafter
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths


def _drafter(draft: Draft, target: Target, paths: Paths | None, quantize: bool) -> Drafter:
    if paths or not target.backend.is_async:
        if cast(EagleConfig, draft.config).parallel_heads:
            return ParallelHeadsDrafter(draft, target, paths, quantize)
        return EagleDrafter(draft, target, paths, quantize)
    from tgi_eagle.drafts.kinds.eagle.device_drafter import EagleDeviceDrafter  # needs Triton

    return EagleDeviceDrafter(draft, target, None, quantize)


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(EagleConfig, draft.config)
    return batch.unroll(EagleNetwork(config, draft.tensors, target.decoder, batch.backend))


KIND = DraftKind(EagleConfig, _drafter, _predict, unrolls=True)
