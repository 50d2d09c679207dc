"""Qwen2.5-VL: images of any size, placed with three-axis rotary positions (M-RoPE)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tgi_eagle.core.step import RotaryLayout, RotaryPosition
from tgi_eagle.inputs.images import within_edge
from tgi_eagle.inputs.prompt import Grid, ImageItem, PlacedImage, linear_layout
from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim, Vision, VisionLoader
from tgi_eagle.shims.llama import common_spec, read_rotary
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.qwen2_5_vl import Qwen25Tower


def decoder_spec(config: Any) -> DecoderSpec:
    text = config.get_text_config()
    rotary = read_rotary(text, sections=text.rope_parameters.get("mrope_section", [16, 24, 24]))
    layers = [
        LayerSpec(rotary, text.sliding_window if kind == "sliding_attention" else None)
        for kind in text.layer_types
    ]
    spec = common_spec(text, layers, text.hidden_act)
    tied_head = config.tie_word_embeddings or spec.tied_head
    return replace(spec, tied_head=tied_head, qkv_bias=True, output_bias=False)


class Qwen25Vision(Vision):
    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, Qwen2VLImageProcessorPil)
        config = loader.config
        self._start, self._end = loader.tokenizer.convert_ids_to_tokens(
            [config.vision_start_token_id, config.vision_end_token_id]
        )
        self.marker = self._start + self.placeholder + self._end
        self._tower = Qwen25Tower(loader.tower, config.vision_config)
        self._context: int = config.get_text_config().max_position_embeddings

    def resize(self, picture: Image.Image) -> Image.Image:
        picture, processor = within_edge(picture, self._max_image_edge), self._processor
        if not processor.do_resize:
            return picture
        height, width = smart_resize(
            picture.height,
            picture.width,
            factor=processor.patch_size * processor.merge_size,
            min_pixels=processor.size.shortest_edge,
            max_pixels=processor.size.longest_edge,
        )
        return picture.resize((width, height), processor.resample)

    def prepare(self, picture: Image.Image) -> ImageItem:
        inputs = self._process([picture])
        pixels, patch_grid = inputs["pixel_values"], inputs["image_grid_thw"]
        height, width = (patch_grid[0, 1:] // self._processor.merge_size).tolist()
        text = self._start + self.placeholder * (height * width) + self._end
        return ImageItem(text, [pixels.byte()], (height, width))

    def encode(self, tiles: Tensor, grids: Sequence[Grid]) -> Sliced:
        """An image's one tile has all its patches."""
        return self._tower(self.pixel_values(tiles), grids)

    def count_patches(self, tile: Tensor) -> int:
        return len(tile)

    def blank_image(self, max_patches: float) -> ImageItem | None:
        cells = int(min(self._max_cells(), max_patches / self._processor.merge_size**2))
        if cells < 1:
            return None
        height = max(n for n in range(1, math.isqrt(cells) + 1) if cells % n == 0)
        grid = (height, cells // height)
        return ImageItem("", [self._tower.blank_tile(grid)], grid)

    def _max_cells(self) -> int:
        """Of one picture. A prompt is refused if they exceed the context."""
        processor, cells = self._processor, self._context
        side = processor.patch_size * processor.merge_size
        if self._max_image_edge is not None:
            cells = math.ceil(self._max_image_edge / side) ** 2
        if processor.do_resize:
            fewest, most = processor.size.shortest_edge, processor.size.longest_edge
            cells = min(max(cells, fewest // side**2), most // side**2)
        return min(cells, self._context)

    def rotary_layout(self, images: list[PlacedImage]) -> RotaryLayout:
        """An image is a grid at one moment, and the text resumes after its longer side."""
        known: list[RotaryPosition] = []
        delta = 0  # rotary position minus logical position, for text
        for placed in images:
            assert placed.image.grid is not None
            height, width = placed.image.grid
            known += [linear_layout(i + delta) for i in range(len(known), placed.positions[0])]
            origin = len(known) + delta
            cells = product(range(height), range(width))
            known += [(origin, origin + y, origin + x) for y, x in cells]
            delta = origin + max(height, width) - len(known)
        return lambda i: known[i] if i < len(known) else linear_layout(i + delta)


SHIM = Shim(
    decoder_spec,
    renames={r"(model\.)?visual\.": "tower.", r"model\.language_model\.": "model."},
    vision=Qwen25Vision,
)
