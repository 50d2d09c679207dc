"""Shims describe model families: weight names, the decoder, and how images enter the prompt."""

from tgi_eagle.shims import (
    gemma3,
    idefics3,
    llama,
    mistral,
    qwen2,
    qwen2_5_vl,
    qwen2_vl,
    qwen3,
    qwen3_vl,
)
from tgi_eagle.shims.base import Shim

# By the `model_type` of config.json.
SHIMS: dict[str, Shim] = {
    "llama": llama.SHIM,
    "mistral": mistral.SHIM,
    "qwen2": qwen2.SHIM,
    "qwen3": qwen3.SHIM,
    "gemma3": gemma3.SHIM,
    "gemma3_text": gemma3.TEXT_SHIM,
    "qwen2_vl": qwen2_vl.SHIM,
    "qwen2_5_vl": qwen2_5_vl.SHIM,
    "qwen3_vl": qwen3_vl.SHIM,
    "idefics3": idefics3.SHIM,
}
