"""Qwen2-VL: a Qwen2 decoder with three-axis rotary positions (M-RoPE)."""

from dataclasses import replace
from typing import Any

from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims import qwen2
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.qwen_vision import RENAMES, QwenVision
from tgi_eagle.towers.qwen2_vl import Qwen2Tower


def decoder_spec(config: Any) -> DecoderSpec:
    text = config.get_text_config()
    spec = qwen2.decoder_spec(text, text.rope_parameters.get("mrope_section", [16, 24, 24]))
    return replace(spec, tied_head=config.tie_word_embeddings or spec.tied_head)


class Qwen2Vision(QwenVision):
    tower_class = Qwen2Tower


SHIM = Shim(decoder_spec, RENAMES, vision=Qwen2Vision)
