"""Shims describe model families: weight names, the decoder, and how images enter the prompt."""

from tgi_eagle.shims import gemma3, idefics3, llama, qwen2_5_vl
from tgi_eagle.shims.base import Shim

# By the `model_type` of config.json.
SHIMS: dict[str, Shim] = {
    "llama": llama.SHIM,
    "gemma3": gemma3.SHIM,
    "gemma3_text": gemma3.TEXT_SHIM,
    "qwen2_5_vl": qwen2_5_vl.SHIM,
    "idefics3": idefics3.SHIM,
}
