"""Reads and writes drafts in our own format, which docs/drafts.md describes."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors.torch import save
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import write_atomically
from tgi_eagle.drafts.config import FORMAT, FORMAT_VERSION, DraftConfig
from tgi_eagle.drafts.eagle3 import Eagle3Network
from tgi_eagle.shims.checkpoint import WEIGHT_FILES, Checkpoint
from tgi_eagle.shims.target import Target

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Draft:
    config: DraftConfig
    tensors: dict[str, Tensor]  # without a head, the draft borrows rows of the target's
    token_ids: Tensor  # [draft vocab], the target's id for each of the draft's

    def network(self, target: Target) -> Eagle3Network:
        head = self.tensors.get(_HEAD)
        if head is None:
            head = target.head.read_weight()[self.token_ids]
        return Eagle3Network(self.config, self.tensors, head, target.backend)


def save_draft(draft: Draft, folder: Path) -> None:
    offsets = draft.token_ids - torch.arange(len(draft.token_ids))
    settings = {"format": FORMAT, "format_version": FORMAT_VERSION, **draft.config.model_dump()}
    folder.mkdir(parents=True, exist_ok=True)
    # The config goes first: it marks the folder as ours, should a crash call for a second run.
    write_atomically(folder / "config.json", (json.dumps(settings, indent=2) + "\n").encode())
    write_atomically(folder / "model.safetensors", save({**draft.tensors, "d2t": offsets}))


def locate_draft(name: str) -> Path:
    """The folder of a draft, given as a folder or a Hub id. This needs no target."""
    _read_config(Checkpoint.locate(name, None, ("config.json",)))
    return Checkpoint.locate(name, None, ("config.json", *WEIGHT_FILES)).folder


def load_draft(folder: Path, target: Target) -> Draft:
    """Loads a draft, and checks that it fits `target`."""
    checkpoint = Checkpoint(folder)
    config = _read_config(checkpoint)
    if misfit := config.misfit(target.spec):
        raise SetupError(
            f"{checkpoint.require('config.json')}: {misfit}; "
            f"this draft was trained for {config.target_model_id}"
        )

    weights = checkpoint.weights()
    shapes = config.tensor_shapes()
    if _HEAD in weights:
        shapes[_HEAD] = (config.draft_vocab_size, config.hidden_size)
    tensors = {name: weights.get(name, *shape) for name, shape in shapes.items()}
    if unknown := sorted(weights.readers.keys() - {*shapes, "d2t"}):
        raise SetupError(f"{weights.source}: the tensor {unknown[0]} is not part of this draft")
    offsets = weights.get("d2t", config.draft_vocab_size).long()
    token_ids = offsets + torch.arange(config.draft_vocab_size)
    if token_ids.min() < 0 or token_ids.max() >= config.vocab_size:
        raise SetupError(f"{weights.source}: d2t points outside the target's vocabulary")
    return Draft(config, tensors, token_ids)


def _read_config(checkpoint: Checkpoint) -> DraftConfig:
    path, settings = checkpoint.require("config.json"), checkpoint.read_json("config.json")
    if settings.pop("format", None) != FORMAT:
        raise SetupError(f"{path}: format is not {FORMAT!r}; only `tgi-eagle train` drafts load")
    if (version := settings.pop("format_version", None)) != FORMAT_VERSION:
        raise SetupError(
            f"{path}: format_version is {version}, and this release reads {FORMAT_VERSION}"
        )
    try:
        return DraftConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{part}: " for part in problem["loc"][:1])
        raise SetupError(f"{path}: {where}{problem['msg']}") from error


def holds_other_model(folder: Path) -> bool:
    """Whether saving a draft there would overwrite a model that is not one."""
    checkpoint = Checkpoint(folder)
    if not checkpoint.has("config.json"):
        return checkpoint.has("model.safetensors")
    return checkpoint.read_json("config.json").get("format") != FORMAT
