"""Shims describe model families: weight names, the decoder, and how images enter the prompt."""

from dataclasses import replace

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
from tgi_eagle.shims.video.qwen2_vl import Qwen2Video, Qwen25Video
from tgi_eagle.shims.video.qwen3_vl import Qwen3Video
from tgi_eagle.shims.video.smolvlm import SmolVLMVideo

# By the `model_type` of config.json.
SHIMS: dict[str, Shim] = {
    "llama": llama.SHIM,
    "mistral": mistral.SHIM,
    "ministral": mistral.SHIM,  # as transformers saves a Mistral that has `layer_types`
    "qwen2": qwen2.SHIM,
    "qwen3": qwen3.SHIM,
    "gemma3": gemma3.SHIM,
    "gemma3_text": gemma3.TEXT_SHIM,
    "qwen2_vl": replace(qwen2_vl.SHIM, video=Qwen2Video),
    "qwen2_5_vl": replace(qwen2_5_vl.SHIM, video=Qwen25Video),
    "qwen3_vl": replace(qwen3_vl.SHIM, video=Qwen3Video),
    "idefics3": idefics3.SHIM,
    "smolvlm": replace(idefics3.SHIM, video=SmolVLMVideo),  # SmolVLM2 differs in nothing else
}
