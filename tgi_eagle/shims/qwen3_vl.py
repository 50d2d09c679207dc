"""Qwen3-VL: a Qwen3 decoder with interleaved M-RoPE, whose first layers get more of each image."""

from dataclasses import replace
from typing import Any

from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.llama import common_spec, read_rotary
from tgi_eagle.shims.qwen_vision import RENAMES, QwenVision
from tgi_eagle.towers.qwen3_vl import Qwen3Tower


def decoder_spec(config: Any) -> DecoderSpec:
    text = config.get_text_config()
    # transformers interleaves whether or not the config says `mrope_interleaved`.
    sections = text.rope_parameters.get("mrope_section", [24, 20, 20])
    layer = LayerSpec(read_rotary(text, sections=sections, interleaved=True))
    spec = common_spec(text, [layer] * text.num_hidden_layers, text.hidden_act)
    return replace(
        spec,
        tied_head=config.tie_word_embeddings or spec.tied_head,
        query_key_norms=True,
        deepstack_layers=len(config.vision_config.deepstack_visual_indexes),
    )


class Qwen3Vision(QwenVision):
    tower_class = Qwen3Tower


SHIM = Shim(decoder_spec, RENAMES, vision=Qwen3Vision)
