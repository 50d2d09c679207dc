"""The draft that learning begins with: the one that serves, or else a new one."""

from typing import cast

import torch

from tgi_eagle.core.options import default_aux_layer_ids
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.learn.traffic import LOOKBACK
from tgi_eagle.loading.target import Target
from tgi_eagle.train.initial_weights import blank_draft
from tgi_eagle.train.settings import DraftShape, TrainSettings
from tgi_eagle.train.start import draft_config

LEARNABLE_KINDS = ("eagle3", "peagle", "dflash", "dspark")
NEW_SHAPE = DraftShape("eagle3", lookback=LOOKBACK)  # docs/training.md says why


def learnable(draft: Draft | None) -> Draft | None:
    """That draft, if learning can go on from it."""
    return draft if draft is not None and draft.config.kind in LEARNABLE_KINDS else None


def block_size(config: DraftConfig) -> int | None:
    """None for a draft that needs a pass for each level of a tree."""
    return getattr(config, "block_size", None)


def new_config(target: Target, aux_layer_ids: tuple[int, ...] | None = None) -> TransformerConfig:
    """Of a draft that starts from nothing."""
    layers = aux_layer_ids or default_aux_layer_ids(len(target.spec.layers))
    return cast(
        TransformerConfig, draft_config(target, NEW_SHAPE, layers, TrainSettings.unroll_steps)
    )


def first_draft(target: Target, aux_layer_ids: tuple[int, ...], loaded: Draft | None) -> Draft:
    if loaded is None:
        config = new_config(target, aux_layer_ids)
        return blank_draft(config, torch.arange(config.draft_vocab_size), target, TrainSettings())
    # It will learn from samples that look no further back, and is judged on such.
    lookback = min(cast(TransformerConfig, loaded.config).lookback or LOOKBACK, LOOKBACK)
    return Draft(
        loaded.config.model_copy(update={"lookback": lookback}), loaded.tensors, loaded.token_ids
    )
