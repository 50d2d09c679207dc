"""DSpark: DFlash with a Markov head, which adds to each guess what the token before it implies."""

from typing import cast

import torch
from torch import Tensor

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Prediction, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
from tgi_eagle.drafts.kinds.dspark.config import (
    CONFIDENCE,
    MARKOV_OUTPUT,
    MARKOV_TABLE,
    DSparkConfig,
)
from tgi_eagle.drafts.kinds.dspark.drafter import DSparkDrafter, MarkovHead
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths

__all__ = ["CONFIDENCE", "KIND", "MARKOV_OUTPUT", "MARKOV_TABLE", "DSparkConfig"]


def _drafter(draft: Draft, target: Target, paths: Paths | None, quantize: bool) -> Drafter:
    if paths or not target.backend.is_async:
        return DSparkDrafter(draft, target, paths, quantize)
    from tgi_eagle.drafts.kinds.dspark.device_drafter import DSparkDeviceDrafter  # needs Triton

    return DSparkDeviceDrafter(draft, target, None, quantize)


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config, tensors = cast(DSparkConfig, draft.config), draft.tensors
    network = DFlashNetwork(config, tensors, target.decoder, batch.backend)
    markov = MarkovHead(tensors, batch.backend) if config.markov_rank else None

    def head(rows: Tensor) -> Tensor:
        normed, previous = rows.split([config.hidden_size, config.markov_rank], dim=1)
        logits = network.logits(normed)
        return logits if markov is None else logits + markov.bias(previous)

    states = batch.run_blocks(network)
    if markov is not None:
        # In one lookup, since each has a gradient of the whole table's size.
        tokens = torch.stack([batch.tokens(depth) for depth in range(len(states))])
        previous = markov.embed(tokens.flatten()).unflatten(0, tokens.shape)
        states = torch.cat([states, previous], dim=2)
    for depth, rows in enumerate(states):
        confidence = None
        if config.confidence_inputs:
            projection = DraftLoader(tensors, batch.backend).linear(CONFIDENCE)
            confidence = projection(rows[:, : config.confidence_width].detach())[:, 0]
        yield Prediction(depth, rows, head, confidence)


KIND = DraftKind(DSparkConfig, _drafter, _predict, has_anchors=True)
