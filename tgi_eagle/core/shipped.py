"""The data that comes with the package: `models/`, one folder a target."""

import json
from dataclasses import replace
from pathlib import Path

from tgi_eagle.core.options import ModelOptions

DEFAULT_MODEL_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MAX_IMAGE_EDGE = 512  # one tile; the checkpoint's own setting cuts a picture into 17

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the folder inside the package; a checkout has it beside the package.
MODELS = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
HELD_OUT_REQUESTS = MODELS / "smolvlm-256m-instruct" / "held-out" / "requests.jsonl"


def shipped_draft(model_id: str) -> Path | None:
    """The folder of the draft that was trained for this Hub id, if we have one."""
    for config in sorted(MODELS.glob("*/draft/config.json")):
        if json.loads(config.read_bytes())["target_model_id"].lower() == model_id.lower():
            return config.parent
    return None


def with_default_model(options: ModelOptions) -> ModelOptions:
    if options.model_id:
        return options
    edge = options.max_image_edge or DEFAULT_MAX_IMAGE_EDGE
    return replace(options, model_id=DEFAULT_MODEL_ID, max_image_edge=edge)


def held_out_requests(takes_images: bool) -> Path:
    return HELD_OUT_REQUESTS if takes_images else HELD_OUT_REQUESTS.with_name("text.jsonl")
