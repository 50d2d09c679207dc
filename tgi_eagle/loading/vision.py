"""Loads a model's vision side, and the input processor that feeds it."""

from functools import partial
from typing import Any

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import Precision
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.image_cache import ImageCache
from tgi_eagle.inputs.processor import InputProcessor
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.stored import StoredModel
from tgi_eagle.loading.template_file import check_chat_template, read_chat_template
from tgi_eagle.shims.base import Vision, VisionLoader
from tgi_eagle.towers.loader import TowerLoader


def check_vision_options(model: StoredModel, options: ModelOptions) -> None:
    if model.shim.vision is None and options.max_image_edge is not None:
        raise SetupError(
            f"--max-image-edge does not apply to {model.model_id}, which takes text only"
        )


def load_vision(
    model: StoredModel,
    options: ModelOptions,
    tokenizer: Any,
    backend: Backend,
    precision: Precision,
) -> Vision | None:
    if model.shim.vision is None:
        return None
    try:
        return model.shim.vision(
            VisionLoader(
                image_processor=partial(_load_image_processor, model.checkpoint),
                config=model.config,
                tokenizer=tokenizer,
                tower=TowerLoader(model.weights, backend, precision),
                max_image_edge=options.max_image_edge,
            )
        )
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"{model.checkpoint.require('config.json')}: the vision settings cannot be used: "
            f"{one_line(error)}"
        ) from error


def load_input_processor(
    model: StoredModel, options: ModelOptions, tokenizer: Any, vision: Vision | None
) -> InputProcessor:
    template_path, template = read_chat_template(model.checkpoint, tokenizer)
    images = ImageCache(options.image_cache_mib << 20)
    input_processor = InputProcessor(model.spec, tokenizer, template, vision, images)
    if template is not None:
        check_chat_template(input_processor, template_path)
    return input_processor


def _load_image_processor(checkpoint: Checkpoint, kind: Any) -> Any:
    try:
        return kind.from_pretrained(checkpoint.folder)
    except (OSError, ValueError) as error:
        checkpoint.require("preprocessor_config.json")
        checkpoint.check_for_transformers("preprocessor_config.json", "processor_config.json")
        raise SetupError(f"{checkpoint.folder}: {one_line(error)}") from error
