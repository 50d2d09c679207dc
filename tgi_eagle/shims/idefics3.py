"""Idefics3, the architecture of SmolVLM: a Llama decoder that reads an image tile by tile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Idefics3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.prompt import Grid, ImageItem
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims import llama
from tgi_eagle.shims.base import Shim, TiledVision, VisionLoader
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.siglip import SiglipTower

_FENCE = "<fake_token_around_image>"


def decoder_spec(config: Any) -> DecoderSpec:
    text = config.text_config
    if text.model_type != "llama":
        raise SetupError(f"text_config.model_type {text.model_type!r} is not supported")
    return replace(llama.decoder_spec(text), tied_head=config.tie_word_embeddings)


class Idefics3Vision(TiledVision):
    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, Idefics3ImageProcessorPil)
        config, tower = loader.config, loader.config.vision_config
        self.marker = self.placeholder
        side, self._scale_factor = tower.image_size // tower.patch_size, config.scale_factor
        tile_rows = side**2 // config.scale_factor**2
        self._tile_text = self.placeholder * tile_rows
        self._tower = SiglipTower(loader.tower, tower, _position_ids(side))
        projection = loader.tower.outer(
            "projector.modality_projection.proj",
            config.text_config.hidden_size,
            tower.hidden_size * config.scale_factor**2,
            has_bias=False,
        )
        self._projector = self._backend.linear(projection)

    def resize(self, picture: Image.Image) -> Image.Image:
        processor = self._processor
        if not processor.do_resize:
            return picture
        # This processor scales small pictures up as well, so the limit must replace its size.
        height, width = processor.size.height, processor.size.width
        if edge := self._max_image_edge or processor.size.longest_edge:
            shape_only = np.broadcast_to(0, (picture.height, picture.width))
            height, width = get_resize_output_image_size(shape_only, edge)
        return picture.resize((width, height), processor.resample)

    def prepare(self, picture: Image.Image) -> ImageItem:
        inputs = self._process([[picture]], do_pad=False, return_row_col_info=True)
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        tiles = inputs["pixel_values"][0]  # [tiles, 3, height, width]; the whole picture is last

        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{_FENCE}<row_{row}_col_{column}>{self._tile_text}"
            text += "\n" if row < rows else "\n\n"
        text += global_tile_text(self._tile_text)
        return ImageItem(text, list(tiles.contiguous().split(1)))

    def encode(self, tiles: Tensor, grids: Sequence[Grid]) -> Sliced:
        patches = yield from self._tower(self.pixel_values(tiles))
        # The pixel shuffle: each square of patches becomes one row.
        factor, side = self._scale_factor, self._tower.side // self._scale_factor
        squares = patches.view(len(tiles) * side, factor, side, -1).transpose(1, 2)
        return self._projector(squares.reshape(len(tiles) * side * side, -1).contiguous())


def global_tile_text(placeholders: str) -> str:
    """For a tile that shows the whole picture."""
    return f"{_FENCE}<global-img>{placeholders}{_FENCE}"


def _position_ids(side: int) -> Tensor:
    """Idefics3 finds a patch's place by fractions, whose rounding may give it its neighbour's."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    places = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (places[:, None] * side + places).flatten()


SHIM = Shim(
    decoder_spec,
    renames={
        r"model\.text_model\.": "model.",
        r"model\.vision_model\.": "tower.",
        r"model\.connector\.": "projector.",
    },
    vision=Idefics3Vision,
)
