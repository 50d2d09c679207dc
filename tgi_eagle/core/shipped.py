"""The data that comes with the package: `models/`, one folder a target."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from tgi_eagle.core.options import ModelOptions

DEFAULT_MODEL_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MAX_IMAGE_EDGE = 512  # one tile; the checkpoint's own setting cuts a picture into 17
SHIPPED_PREFIX = "shipped:"

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folder inside the package; a checkout has it beside the package.
MODELS = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
HELD_OUT_REQUESTS = MODELS / "smolvlm-256m-instruct" / "held-out" / "requests.jsonl"


@dataclass(frozen=True)
class ShippedDraft:
    folder: Path
    target_model_id: str
    target_fingerprint: str
    target_shape: tuple[int, int, int]  # layers, hidden size, vocabulary

    @property
    def name(self) -> str:
        return SHIPPED_PREFIX + self.folder.parent.name


def shipped_drafts() -> list[ShippedDraft]:
    drafts = []
    for path in sorted(MODELS.glob("*/draft/config.json")):
        config = json.loads(path.read_bytes())
        shape = config["target_layers"], config["target_hidden_size"], config["vocab_size"]
        drafts.append(
            ShippedDraft(
                path.parent, config["target_model_id"], config["target_fingerprint"], shape
            )
        )
    return drafts


def shipped_draft(model_id: str) -> Path | None:
    """The folder of the draft that was trained for this Hub id, if we have one."""
    for draft in shipped_drafts():
        if draft.target_model_id.lower() == model_id.lower():
            return draft.folder
    return None


def with_default_model(options: ModelOptions) -> ModelOptions:
    if options.model_id:
        return options
    edge = options.max_image_edge or DEFAULT_MAX_IMAGE_EDGE
    return replace(options, model_id=DEFAULT_MODEL_ID, max_image_edge=edge)


def held_out_requests(takes_images: bool) -> Path:
    return HELD_OUT_REQUESTS if takes_images else HELD_OUT_REQUESTS.with_name("text.jsonl")
