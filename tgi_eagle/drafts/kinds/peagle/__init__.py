"""P-EAGLE: EAGLE-3 with a mask's row for each later guess, all in the pass of the newest token."""

from typing import cast

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.drafts.kinds.peagle.config import MASK_STATE, PEagleConfig
from tgi_eagle.drafts.kinds.peagle.drafter import PEagleDrafter
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths

__all__ = ["KIND", "MASK_STATE", "PEagleConfig"]


def _drafter(draft: Draft, target: Target, paths: Paths | None, quantize: bool) -> Drafter:
    if paths or not target.backend.is_async:
        return PEagleDrafter(draft, target, paths, quantize)
    from tgi_eagle.drafts.kinds.peagle.device_drafter import PEagleDeviceDrafter  # needs Triton

    return PEagleDeviceDrafter(draft, target, None, quantize)


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(PEagleConfig, draft.config)
    network = EagleNetwork(config, draft.tensors, target.decoder, batch.backend)
    return batch.run_masks(
        network, config.block_size, config.mask_token_id, draft.tensors[MASK_STATE][0]
    )


KIND = DraftKind(PEagleConfig, _drafter, _predict, has_anchors=True)
