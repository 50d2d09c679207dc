"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.llama import common_spec, read_layers, read_rotary


def decoder_spec(config: Any, mrope_section: Sequence[int] | None = None) -> DecoderSpec:
    layers = read_layers(config, read_rotary(config, sections=mrope_section))
    return replace(common_spec(config, layers, config.hidden_act), qkv_bias=True, output_bias=False)


SHIM = Shim(decoder_spec, renames={})
