"""Qwen3: Llama with a norm over each head of the queries and keys."""

from dataclasses import replace
from typing import Any

from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.llama import common_spec, read_layers, read_rotary


def decoder_spec(config: Any) -> DecoderSpec:
    layers = read_layers(config, read_rotary(config))
    return replace(common_spec(config, layers, config.hidden_act), query_key_norms=True)


SHIM = Shim(decoder_spec, renames={})
