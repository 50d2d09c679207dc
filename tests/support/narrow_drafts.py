"""Untrained drafts that are often right, since they and the target choose among three tokens."""

import torch

from tests.support.driving import random_tensors
from tgi_eagle.core.options import default_aux_layer_ids
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.start import draft_config

TOKENS = [70, 81, 95]
ONLY_ITS_TOKENS = {"logit_bias": dict.fromkeys(TOKENS, 30.0)}  # a request's sampling


def narrow_draft(target, drafter, **changes):
    aux_layer_ids = default_aux_layer_ids(len(target.spec.layers))
    config = draft_config(target, DraftShape(drafter, len(TOKENS)), aux_layer_ids, 4)
    if drafter != "medusa":
        changes = {"rope_theta": 50.0} | changes  # so that a wrong position shows
    config = type(config).model_validate(config.model_dump() | changes)
    head = {"lm_head.weight": (len(TOKENS), target.spec.hidden_size)}
    return Draft(config, random_tensors(config.tensor_shapes() | head), torch.tensor(TOKENS))
