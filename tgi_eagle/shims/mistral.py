"""Mistral: Llama with one sliding window for all layers, or none."""

from typing import Any

from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.llama import common_spec, read_rotary


def decoder_spec(config: Any) -> DecoderSpec:
    layers = [LayerSpec(read_rotary(config), config.sliding_window)] * config.num_hidden_layers
    return common_spec(config, layers, config.hidden_act)


SHIM = Shim(decoder_spec, renames={})
