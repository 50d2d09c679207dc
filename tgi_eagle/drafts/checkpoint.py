"""Finds, reads and writes drafts. docs/draft-formats.md describes the files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import save
from torch import Tensor

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.files import make_writable_folder, write_together
from tgi_eagle.core.options import LOOKUP, NO_DRAFT, SELF_DRAFT
from tgi_eagle.drafts.config import FORMAT, FORMAT_VERSION, DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.drafts.layouts import LAYOUTS, Source, eagle, ours, recognise
from tgi_eagle.drafts.layouts.unsupported import MASK_EMBEDDING, is_block_draft
from tgi_eagle.drafts.overrides import check_overrides
from tgi_eagle.layers.weights import Weights
from tgi_eagle.loading.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint
from tgi_eagle.loading.stored import StoredModel
from tgi_eagle.shims import SHIMS

KEYWORDS = (SELF_DRAFT, LOOKUP, NO_DRAFT)  # the values of `--draft` that name no files
_CONFIG = "config.json"
WEIGHTS = "model.safetensors"
# In order of preference. Each may also be sharded.
_WEIGHT_FILES = (
    "medusa_lm_head.safetensors",
    WEIGHTS,
    "pytorch_model.bin",
    "medusa_lm_head.pt",
)


def save_draft(draft: Draft, folder: Path, backup: Path | None = None) -> None:
    """A draft that is already there is replaced, or else moved to `backup`."""
    settings = {"format": FORMAT, "format_version": FORMAT_VERSION, **draft.config.model_dump()}
    write_files(folder, settings, {**draft.tensors, "d2t": draft.offsets()}, backup)


def write_files(
    folder: Path,
    settings: dict[str, Any],
    tensors: Mapping[str, Tensor],
    backup: Path | None = None,
) -> None:
    make_writable_folder(folder)
    separate = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    # The config goes first: it marks the folder as ours, should a crash call for a second run.
    contents = {
        _CONFIG: (json.dumps(settings, indent=2) + "\n").encode(),
        WEIGHTS: save(separate, {"format": "pt"}),
    }
    write_together(folder, contents, backup)


def locate_draft(name: str, revision: str | None = None) -> Path:
    """The folder of a draft, given as a folder or a Hub id. This needs no target."""
    if name in KEYWORDS and not Path(name).is_dir():
        raise SetupError(f"{name} is a value for --draft, and no trained draft with files")
    if locate_language_model(name, revision):
        raise SetupError(
            f"{name} is a whole language model; --draft takes one, but this needs a trained draft"
        )
    checkpoint = Checkpoint.locate(name, revision, ("*.json", MASK_EMBEDDING))
    recognise(checkpoint.require(_CONFIG), checkpoint.read_json(_CONFIG))
    return _with_weights(name, revision).folder


def locate_language_model(name: str, revision: str | None = None) -> Path | None:
    """The folder of a whole model that could serve as a draft. None for anything else."""
    settings = Checkpoint.locate(name, revision, ("*.json",)).read_json(_CONFIG)
    named = str(settings.get("architectures"))
    is_model = re.search("ForCausalLM|ForConditionalGeneration", named) and "Eagle" not in named
    if not is_model or is_block_draft(settings) or settings.get("model_type") not in list(SHIMS):
        return None
    if layout := next((layout for layout in LAYOUTS if layout.claims(settings)), None):
        # EAGLE's config is that of a model with a layer or two, so only the tensors tell.
        if layout is not eagle.LAYOUT:
            return None
        checkpoint = _with_weights(name, revision)
        file_name = _weight_file(checkpoint)
        names = checkpoint.weights(file_name=file_name).stored if file_name else {}
        if "model.norm.weight" not in names or any(n.endswith("fc.weight") for n in names):
            return None
    return Checkpoint.locate(name, revision, SETTINGS_FILES + WEIGHT_FILES).folder


def _with_weights(name: str, revision: str | None) -> Checkpoint:
    for file_name in _WEIGHT_FILES:
        checkpoint = Checkpoint.locate(name, revision, (file_name.replace(".", "*."),))
        if _weight_file(checkpoint):
            break
    return checkpoint


def load_draft(
    folder: Path, target: StoredModel, overrides: Mapping[str, Any] | None = None
) -> Draft:
    """Loads a draft of any layout, and checks that it fits `target`."""
    checkpoint = Checkpoint(folder)
    path, settings = checkpoint.require(_CONFIG), checkpoint.read_json(_CONFIG)
    layout = recognise(path, settings)
    file_name = _weight_file(checkpoint)
    if file_name is None and layout is ours.LAYOUT:  # its kind may have no tensors
        weights = Weights(str(folder / WEIGHTS), {})
    else:
        weights = checkpoint.weights(file_name=file_name or WEIGHTS)
    source = Source(settings, dict(weights.stored), target.spec)
    try:
        fields = layout.read(source)
    except KeyError as error:
        raise SetupError(f"{path}: {error.args[0]} is missing") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise SetupError(f"{path}: as a {layout.name} draft: {one_line(error)}") from error
    check_overrides(overrides or {}, fields.get("kind"))
    config = _fitting_config(fields, overrides or {}, path, target)
    assumptions = [text for name, text in source.assumptions if name not in (overrides or {})]
    tensors, token_ids = _read_tensors(config, Weights(weights.source, source.tensors))
    return Draft(config, tensors, token_ids, layout.name, assumptions)


def _fitting_config(
    fields: dict[str, Any], overrides: Mapping[str, Any], path: Path, target: StoredModel
) -> DraftConfig:
    fields = fields | dict(overrides)
    if fields.get("mask_token_id", 0) is None:  # any guess at it would be wrong
        raise SetupError(
            f"{path}: mask_token_id is missing; give the one that it was trained with as "
            "--draft-override mask_token_id=N"
        )
    config = validated(fields, f"{path} with --draft-override" if overrides else str(path))
    if misfit := config.misfit(target.spec):
        made_for = config.target_model_id or "another model"
        raise SetupError(f"{path}: {misfit}; this draft was trained for {made_for}")
    return config


def validated(fields: Mapping[str, Any], where: str) -> DraftConfig:
    if (kind := fields.get("kind")) not in list(KINDS):
        raise SetupError(f"{where}: kind must be one of {', '.join(KINDS)}, not {kind!r}")
    try:
        return KINDS[kind].config.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = "".join(f"{part}: " for part in problem["loc"][:1])
        message = problem["msg"].removeprefix("Value error, ")
        raise SetupError(f"{where}: {name}{message}") from error


def named_target(folder: Path) -> str | None:
    match Checkpoint(folder).read_json(_CONFIG):
        case (
            {"target_model_id": str(name)}
            | {"target_model_name_or_path": str(name)}
            | {"tgi_eagle": {"target_model_id": str(name)}}
            | {"speculators_config": {"verifier": {"name_or_path": str(name)}}}
        ):
            return name
    return None


def holds_other_model(folder: Path) -> bool:
    """Whether saving a draft there would overwrite a model that is not one of ours."""
    checkpoint = Checkpoint(folder)
    if not checkpoint.has(_CONFIG):
        return _weight_file(checkpoint) is not None
    return checkpoint.read_json(_CONFIG).get("format") != FORMAT


def _weight_file(checkpoint: Checkpoint) -> str | None:
    names = (n for n in _WEIGHT_FILES if checkpoint.has(n) or checkpoint.has(f"{n}.index.json"))
    return next(names, None)


def _read_tensors(config: DraftConfig, weights: Weights) -> tuple[dict[str, Tensor], Tensor]:
    shapes = config.tensor_shapes()
    shapes |= {name: shape for name, shape in config.optional_shapes().items() if name in weights}
    if unknown := sorted(weights.stored.keys() - {*shapes, "d2t"}):
        missing = "".join(
            f", and {name} is missing" for name in sorted(shapes - weights.stored.keys())[:1]
        )
        raise SetupError(
            f"{weights.source}: the tensor {unknown[0]} is not part of this draft{missing}"
        )
    if shapes and not weights.stored:
        raise SetupError(f"{weights.source}: the file is missing, or holds no tensors")
    tensors = {name: weights.get(name, *shape) for name, shape in shapes.items()}
    if odd := [n for n, t in tensors.items() if not t.is_floating_point() or t.element_size() < 2]:
        raise SetupError(f"{weights.source}: the tensor {odd[0]} is quantised")
    token_ids = torch.arange(config.draft_vocab_size)
    if "d2t" in weights or config.draft_vocab_size != config.vocab_size:
        token_ids += weights.get("d2t", config.draft_vocab_size).long()
    if token_ids.min() < 0 or token_ids.max() >= config.vocab_size:
        raise SetupError(f"{weights.source}: d2t points outside the target's vocabulary")
    return tensors, token_ids
