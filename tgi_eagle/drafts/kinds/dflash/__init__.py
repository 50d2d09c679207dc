"""DFlash: one pass over the newest token and a row of masks guesses a whole block."""

from typing import cast

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Prediction, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dflash.drafter import DFlashDrafter
from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths


def _drafter(draft: Draft, target: Target, paths: Paths | None, quantize: bool) -> Drafter:
    if paths or not target.backend.is_async:
        return DFlashDrafter(draft, target, paths, quantize)
    from tgi_eagle.drafts.kinds.dflash.device_drafter import DFlashDeviceDrafter  # needs Triton

    return DFlashDeviceDrafter(draft, target, None, quantize)


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config = cast(DFlashConfig, draft.config)
    network = DFlashNetwork(config, draft.tensors, target.decoder, batch.backend)
    for depth, normed in enumerate(batch.run_blocks(network)):
        yield Prediction(depth, normed, network.logits)


KIND = DraftKind(DFlashConfig, _drafter, _predict, has_anchors=True)
