"""Mistral: Llama with a sliding window, if its config has one."""

from typing import Any

from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.llama import common_spec, read_layers, read_rotary


def decoder_spec(config: Any) -> DecoderSpec:
    rotary = read_rotary(config)
    if getattr(config, "layer_types", None):  # Ministral's, where only some layers have it
        layers = read_layers(config, rotary)
    else:
        layers = [LayerSpec(rotary, config.sliding_window)] * config.num_hidden_layers
    return common_spec(config, layers, config.hidden_act)


SHIM = Shim(decoder_spec, renames={})
