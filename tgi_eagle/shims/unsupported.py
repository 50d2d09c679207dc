"""Architectures that the decoder cannot express, which are refused by name."""

import re
from typing import Any

from tgi_eagle.core.errors import SetupError

_EXPERTS = "is a mixture of experts"
_RECURRENT = "has recurrent layers"
_REMEDY = "only dense models whose layers all use attention are supported"

_EXPERT_TYPES = re.compile(r".*moe.*|mixtral|dbrx|deepseek_v\d+|gpt_oss|llama4.*")
_RECURRENT_TYPES = re.compile(
    r".*mamba.*|qwen3_5.*|qwen3_next|lfm2.*|jamba|bamba|zamba\d*|falcon_h1|nemotron_h"
    r"|recurrent_gemma|rwkv.*|xlstm"
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")
_RECURRENT_SETTINGS = ("linear_conv_kernel_dim", "mamba_d_state", "ssm_state_size", "conv_L_cache")


def refuse_unsupported_architecture(settings: dict[str, Any]) -> None:
    """`settings` is what config.json holds."""
    nested = [settings.get(name) for name in ("text_config", "llm_config")]
    parts = [part for part in (settings, *nested) if isinstance(part, dict)]
    faults = []
    if any(map(_has_experts, parts)):
        faults.append(_EXPERTS)
    if any(map(_has_recurrent_layers, parts)):
        faults.append(_RECURRENT)
    if faults:
        model = f"model_type {settings.get('model_type')!r}"
        raise SetupError(f"{model} {' and '.join(faults)}; {_REMEDY}")


def _has_experts(settings: dict[str, Any]) -> bool:
    counts = [settings.get(name) for name in _EXPERT_COUNTS]
    if any(isinstance(count, int) and count > 1 for count in counts):
        return True
    return bool(_EXPERT_TYPES.fullmatch(str(settings.get("model_type"))))


def _has_recurrent_layers(settings: dict[str, Any]) -> bool:
    kinds = settings.get("layer_types")
    if isinstance(kinds, list) and any(kind in _RECURRENT_LAYERS for kind in kinds):
        return True
    if any(settings.get(name) for name in _RECURRENT_SETTINGS):
        return True
    return bool(_RECURRENT_TYPES.fullmatch(str(settings.get("model_type"))))
