"""Reads LoRA adapters in PEFT's format."""

import math
import re
from typing import Any

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.layers.lora import Adapter, LowRank
from tgi_eagle.loading.checkpoint import Checkpoint, renamed
from tgi_eagle.loading.stored import StoredModel

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
)


def locate_adapter(name: str, revision: str | None) -> Checkpoint:
    return Checkpoint.locate(name, revision, (_CONFIG, *_WEIGHT_FILES))


def locate_adapters(listing: str | None) -> dict[str, Checkpoint]:
    """As in TGI: `ID`, `ID@REVISION` or `NAME=ID`, with commas between. An id may be a folder."""
    found: dict[str, Checkpoint] = {}
    for entry in listing.split(",") if listing else ():
        if not (parts := re.fullmatch(r"(?:([^=@]+)=)?([^=@]+)(?:@([^=@]+))?", entry.strip())):
            raise SetupError(f"--lora-adapters: {entry!r} is not ID, ID@REVISION or NAME=ID")
        if (name := parts[1] or parts[2]) in found:
            raise SetupError(f"--lora-adapters: {name} is given twice")
        found[name] = locate_adapter(parts[2], parts[3])
    return found


def load_adapter(name: str, checkpoint: Checkpoint, target: StoredModel) -> Adapter:
    path, settings = checkpoint.require(_CONFIG), checkpoint.read_json(_CONFIG)
    if settings.get("peft_type", "LORA") != "LORA":
        raise SetupError(f"{path}: peft_type {settings['peft_type']!r} is not supported")
    if odd := [key for key in _UNSUPPORTED if settings.get(key)]:
        raise SetupError(f"{path}: {odd[0]} is not supported")
    if str(start := settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise SetupError(
            f"{path}: init_lora_weights {start!r} changes the base model; "
            "have peft convert this adapter to a plain LoRA"
        )
    weights = checkpoint.weights(
        file_name=next(filter(checkpoint.has, _WEIGHT_FILES), _WEIGHT_FILES[0])
    )

    updates = {}
    for stored, (shape, _) in weights.stored.items():
        if not (parts := re.fullmatch(r"(base_model\.model\.(.+))\.lora_([AB])\.weight", stored)):
            raise SetupError(f"{weights.source}: the tensor {stored} is not part of a plain LoRA")
        stem, module, layer = parts[1], parts[2], renamed(parts[2], target.shim.renames)
        if f"{stem}.lora_B.weight" not in weights:
            raise SetupError(f"{weights.source}: the tensor {stem}.lora_B.weight is missing")
        if parts[3] == "A":
            continue
        if not (_ADAPTABLE.fullmatch(layer) and f"{layer}.weight" in target.weights):
            if weights.get(stored, *shape).any():  # an untrained one changes nothing
                raise SetupError(
                    f"{weights.source}: {module} is adapted, but only the attention and MLP "
                    f"projections in the decoder of {target.model_id} can be"
                )
            continue
        (outputs, inputs), rank = target.weights.stored[f"{layer}.weight"].shape, shape[-1]
        try:
            scale = _scale(settings, module, rank)
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            re.error,
        ) as error:
            raise SetupError(f"{path}: lora_alpha or its pattern: {one_line(error)}") from error
        down = weights.get(f"{stem}.lora_A.weight", rank, inputs).float() * scale
        updates[layer] = LowRank(down, weights.get(stored, outputs, rank).float())
    if not updates:
        raise SetupError(f"{weights.source}: it adapts no layer of the decoder")
    return Adapter(name, updates)


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = float(next(alphas, settings["lora_alpha"]))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
