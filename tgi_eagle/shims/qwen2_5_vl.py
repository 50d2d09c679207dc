"""Qwen2.5-VL: Qwen2-VL with another tower."""

from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.qwen2_vl import decoder_spec
from tgi_eagle.shims.qwen_vision import RENAMES, QwenVision
from tgi_eagle.towers.qwen2_5_vl import Qwen25Tower


class Qwen25Vision(QwenVision):
    tower_class = Qwen25Tower


SHIM = Shim(decoder_spec, RENAMES, vision=Qwen25Vision)
