"""What the Qwen vision models share: images of any size, placed with M-RoPE."""

import math
from collections.abc import Sequence
from typing import ClassVar

from PIL import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.inputs.images import within_edge
from tgi_eagle.inputs.prompt import Grid, ImageItem, PlacedImage
from tgi_eagle.shims.base import Vision, VisionLoader
from tgi_eagle.shims.mrope import mrope_layout
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.qwen import QwenTower

RENAMES = {r"(model\.)?visual\.": "tower.", r"model\.language_model\.": "model."}


class QwenVision(Vision):
    tower_class: ClassVar[type[QwenTower]]

    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, Qwen2VLImageProcessorPil)
        config = loader.config
        self._start, self._end = loader.tokenizer.convert_ids_to_tokens(
            [config.vision_start_token_id, config.vision_end_token_id]
        )
        self.marker = self._start + self.placeholder + self._end
        self._tower = self.tower_class(loader.tower, config.vision_config)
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
        return mrope_layout(images)
