"""Writes a draft in another project's layout."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import write_files
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.layouts import common, specforge, speculators, speculators_dflash
from tgi_eagle.drafts.layouts.source import Settings
from tgi_eagle.loading.checkpoint import renamed
from tgi_eagle.loading.stored import StoredModel

EXPORT_LAYOUTS = {"speculators": speculators, "specforge": specforge}
_KINDS = {"speculators": ("eagle3", "peagle", "dflash", "dspark"), "specforge": ("eagle3",)}


class _Export(NamedTuple):
    settings: Settings
    tensors: dict[str, Tensor]
    caveats: dict[str, object]  # each note, and whether it applies


def export_draft(draft: Draft, target: StoredModel, layout_name: str, folder: Path) -> list[str]:
    """Returns notes on where that project's server cannot use it, or will feed it differently."""
    config = draft.config.model_copy(update={"target_model_id": target.model_id})
    if config.kind not in (kinds := _KINDS[layout_name]):
        advice = "; use --format speculators" if config.kind in _KINDS["speculators"] else ""
        raise SetupError(
            f"--format {layout_name} takes only {', '.join(kinds)} drafts, "
            f"and this one is {config.kind}{advice}"
        )
    if isinstance(config, DFlashConfig):
        settings, tensors, caveats = _dflash(draft, config, target)
    else:
        assert isinstance(config, EagleConfig)
        settings, tensors, caveats = _eagle(draft, config, target, layout_name)

    dtype = tensors["fc.weight"].dtype
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    if config.draft_vocab_size < config.vocab_size or layout_name == "specforge":
        tensors["d2t"] = draft.offsets()
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), draft.token_ids)
    settings.get("transformer_layer_config", settings)["max_position_embeddings"] = (
        target.spec.max_positions  # servers cap the context at the draft's
    )
    settings["torch_dtype"] = str(dtype).removeprefix("torch.")
    settings[common.OUR_KEY] = config.model_dump(include=set(common.OUR_FIELDS))
    write_files(folder, settings, tensors)
    return [text for text, applies in caveats.items() if applies]


def _eagle(draft: Draft, config: EagleConfig, target: StoredModel, layout_name: str) -> _Export:
    layout = EXPORT_LAYOUTS[layout_name]
    obstacles = layout.obstacles(config) | {
        "parallel heads": config.parallel_heads,
        "extra_input_norm": config.extra_input_norm,
        "a logit_scale": config.logit_scale != 1,
        "a head with no norm before it": not config.final_norm,
    }
    _check_expressible(draft, layout_name, obstacles)
    tensors = dict(draft.tensors_with_head(target))
    if EMBEDDINGS not in tensors:
        scale = config.scaled_embeddings and target.spec.embedding_scale
        tensors[EMBEDDINGS] = target.read_embeddings().float() * (scale or 1)
    settings = layout.write(config, target.config.architectures or [])
    return _Export(
        settings | common.write_aux_boundaries(config),
        {renamed(name, layout.RENAMES): tensor for name, tensor in tensors.items()},
        layout.caveats(config, target.config.model_type, target.shim.vision is not None),
    )


def _dflash(draft: Draft, config: DFlashConfig, target: StoredModel) -> _Export:
    """As that trainer saves it: without the target's embeddings, or the whole of its head."""
    obstacles = speculators_dflash.obstacles(config) | {"a logit_scale": config.logit_scale != 1}
    _check_expressible(draft, "speculators", obstacles)
    is_reduced = config.draft_vocab_size < config.vocab_size
    tensors = draft.tensors_with_head(target) if is_reduced else draft.tensors
    borrowable = {EMBEDDINGS: target.read_embeddings}
    if not is_reduced:
        borrowable[HEAD] = lambda: target.read_head(draft.token_ids)
    has_own_rows = any(
        name in tensors and not torch.equal(tensors[name], read().to(tensors[name]))
        for name, read in borrowable.items()
    )
    return _Export(
        speculators_dflash.write(config, target.config.architectures or []),
        tensors,
        speculators_dflash.caveats(config, target.config.model_type, has_own_rows),
    )


def _check_expressible(draft: Draft, layout_name: str, obstacles: dict[str, object]) -> None:
    is_unordered = bool((draft.token_ids.diff() <= 0).any())
    obstacles = obstacles | {"a vocabulary out of order": is_unordered}
    if found := [name for name, applies in obstacles.items() if applies]:
        raise SetupError(f"the {layout_name} layout has no way to express {' or '.join(found)}")
