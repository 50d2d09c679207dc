"""Loads a checkpoint into transformers, which lacks the libraries for a quantised one."""

import copy
from dataclasses import replace
from typing import Any

import torch

from tgi_eagle.loading.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint
from tgi_eagle.loading.quantized import read_format, with_quantized_modules


def load_float_model(
    auto_class: Any, config: Any, model_id: str, revision: str | None, dtype: torch.dtype
) -> Any:
    """A quantised one gets the matrices as we dequantise them, so that reading is not tested."""
    checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES + WEIGHT_FILES)
    if (stated := read_format(checkpoint)) is None:
        return auto_class.from_pretrained(model_id, revision=revision, dtype=dtype)
    weights = replace(with_quantized_modules(checkpoint.weights(), stated), dtype=dtype)
    tensors = {name: weights.get(name, *shape) for name, (shape, _) in weights.stored.items()}
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    with torch.device("meta"):
        model_class = type(auto_class.from_config(config))
    model = model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    return model
