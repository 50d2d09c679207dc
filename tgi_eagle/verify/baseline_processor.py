"""Loads transformers' processor for a model, without torchvision."""

from types import SimpleNamespace
from typing import Any

import transformers

# By `model_type`: the processors that insist on a video processor, and their image processors.
_WITH_VIDEO = {
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "smolvlm": ("SmolVLMProcessor", "SmolVLMImageProcessorPil"),
}


def load_processor(model_id: str, revision: str | None, model_type: str) -> Any:
    """Of a vision model. Before it is given a video, it must be given a `video_processor`."""
    if model_type in _WITH_VIDEO:
        processor = _without_video(model_id, revision or "main", *_WITH_VIDEO[model_type])
    else:
        processor = transformers.AutoProcessor.from_pretrained(
            model_id, revision=revision, backend="pil"
        )
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def _without_video(model_id: str, revision: str, name: str, images_name: str) -> Any:
    unchecked = {"check_argument_for_proper_class": lambda *_: None}
    kind: Any = type(name, (getattr(transformers, name),), unchecked)
    settings, _ = kind.get_processor_dict(model_id, revision=revision)
    return kind(
        getattr(transformers, images_name).from_pretrained(model_id, revision=revision),
        transformers.AutoTokenizer.from_pretrained(model_id, revision=revision),
        SimpleNamespace(num_frames=None, fps=None),  # SmolVLM's reads these for any chat
        **{key: settings[key] for key in ("chat_template", "image_seq_len") if key in settings},
    )
