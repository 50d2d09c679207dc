"""Loads a model's vision side, and the input processor that feeds it."""

import logging
import math
from functools import partial
from typing import Any

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import Precision
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.image_cache import ImageCache
from tgi_eagle.inputs.processor import InputProcessor
from tgi_eagle.inputs.video import VideoSampling
from tgi_eagle.inputs.video_preparer import MAX_FRAMES, VideoPreparer
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.stored import StoredModel
from tgi_eagle.loading.template_file import check_chat_template, read_chat_template
from tgi_eagle.shims.base import Vision, VisionLoader
from tgi_eagle.shims.video.base import VideoLoader
from tgi_eagle.towers.loader import TowerLoader

logger = logging.getLogger(__name__)


def check_vision_options(model: StoredModel, options: ModelOptions) -> None:
    if model.shim.vision is None and options.max_image_edge is not None:
        raise SetupError(
            f"--max-image-edge does not apply to {model.model_id}, which takes text only"
        )
    fps, max_frames = options.video_fps, options.video_max_frames
    for flag, value in (("--video-fps", fps), ("--video-max-frames", max_frames)):
        if model.shim.video is None and value is not None:
            raise SetupError(f"{flag} does not apply to {model.model_id}, which takes no video")
    if fps is not None and not 0 < fps < math.inf:
        raise SetupError("--video-fps must be a positive number")
    if max_frames is not None and not 1 <= max_frames <= MAX_FRAMES:
        raise SetupError(f"--video-max-frames must be 1 to {MAX_FRAMES}")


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
    videos = _load_videos(model, options, tokenizer, vision)
    input_processor = InputProcessor(model.spec, tokenizer, template, vision, images, videos)
    if template is not None:
        check_chat_template(input_processor, template_path)
    return input_processor


def read_video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """From where transformers looks, in its order. Older checkpoints have only the images'."""
    settings = None
    if checkpoint.has("processor_config.json"):
        settings = checkpoint.read_json("processor_config.json").get("video_processor")
    for name in ("video_preprocessor_config.json", "preprocessor_config.json"):
        if settings is None and checkpoint.has(name):
            settings = checkpoint.read_json(name)
    return {name: value for name, value in dict(settings or {}).items() if value is not None}


def _load_videos(
    model: StoredModel, options: ModelOptions, tokenizer: Any, vision: Vision | None
) -> VideoPreparer | None:
    if model.shim.video is None or vision is None:
        return None
    flags = VideoSampling(options.video_fps, options.video_max_frames)
    try:
        processor = model.shim.video(
            VideoLoader(
                settings=read_video_settings(model.checkpoint),
                image_processor=vision.image_processor,
                config=model.config,
                tokenizer=tokenizer,
                max_image_edge=options.max_image_edge,
            )
        )
    except (SetupError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        problem = f"{model.checkpoint.folder}: the video settings cannot be used: {one_line(error)}"
        if flags != VideoSampling():
            raise SetupError(problem) from error
        logger.warning("%s. Videos will be refused", problem)  # pictures can still be served
        return None
    return VideoPreparer(processor, flags, tokenizer, model.spec.max_positions)


def _load_image_processor(checkpoint: Checkpoint, kind: Any) -> Any:
    try:
        return kind.from_pretrained(checkpoint.folder)
    except (OSError, ValueError) as error:
        checkpoint.require("preprocessor_config.json")
        checkpoint.check_for_transformers("preprocessor_config.json", "processor_config.json")
        raise SetupError(f"{checkpoint.folder}: {one_line(error)}") from error
