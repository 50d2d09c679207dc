"""Writes an EAGLE-3 draft in another project's layout."""

from pathlib import Path
from typing import cast

import torch

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import write_files
from tgi_eagle.drafts.config import EMBEDDINGS
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.layouts import common, specforge, speculators
from tgi_eagle.loading.checkpoint import renamed
from tgi_eagle.loading.stored import StoredModel

EXPORT_LAYOUTS = {"speculators": speculators, "specforge": specforge}


def export_draft(draft: Draft, target: StoredModel, layout_name: str, folder: Path) -> list[str]:
    """Returns notes on where that project's server cannot use it, or will feed it differently."""
    kind, layout = draft.config.kind, EXPORT_LAYOUTS[layout_name]
    if kind != "eagle3":
        raise SetupError(f"only EAGLE-3 drafts can be exported, and this one is {kind}")
    config = cast(EagleConfig, draft.config).model_copy(update={"target_model_id": target.model_id})
    obstacles = layout.obstacles(config) | {
        "parallel heads": config.parallel_heads,
        "extra_input_norm": config.extra_input_norm,
        "a logit_scale": config.logit_scale != 1,
        "a head with no norm before it": not config.final_norm,
        "a vocabulary out of order": bool((draft.token_ids.diff() <= 0).any()),
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise SetupError(f"the {layout_name} layout has no way to express {' or '.join(found)}")

    tensors = dict(draft.tensors_with_head(target))
    if EMBEDDINGS not in tensors:
        scale = config.scaled_embeddings and target.spec.embedding_scale
        tensors[EMBEDDINGS] = target.read_embeddings().float() * (scale or 1)
    dtype = tensors["fc.weight"].dtype
    tensors = {renamed(name, layout.RENAMES): tensor.to(dtype) for name, tensor in tensors.items()}
    if config.draft_vocab_size < config.vocab_size or layout is specforge:
        tensors["d2t"] = draft.offsets()
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), draft.token_ids)

    settings = layout.write(config, target.config.architectures or [])
    settings.get("transformer_layer_config", settings)["max_position_embeddings"] = (
        target.spec.max_positions  # servers cap the context at the draft's
    )
    settings |= common.write_aux_boundaries(config)
    settings["torch_dtype"] = str(dtype).removeprefix("torch.")
    settings[common.OUR_KEY] = config.model_dump(include=set(common.OUR_FIELDS))
    write_files(folder, settings, tensors)

    caveats = layout.caveats(config, target.config.model_type, target.shim.vision is not None)
    return [text for text, applies in caveats.items() if applies]
