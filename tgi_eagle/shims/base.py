"""What a shim consists of."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.inputs.prompt import Grid, ImageItem
from tgi_eagle.inputs.video_processor import VideoProcessor
from tgi_eagle.inputs.vision import ImageProcessor
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims.video.base import VideoLoader
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.loader import TowerLoader
from tgi_eagle.towers.siglip import SiglipTower

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class VisionLoader:
    """What a family's vision side is built from."""

    image_processor: Callable[[Any], Any]  # loads the checkpoint's, given its class
    config: Any  # transformers' config for the whole model
    tokenizer: Any
    tower: TowerLoader
    max_image_edge: int | None


class Vision(ImageProcessor):
    """A family's image processor and its vision encoder: the tower and the projector."""

    def __init__(self, loader: VisionLoader, processor_class: Any) -> None:
        self.placeholder_id: int = loader.config.image_token_id
        self.placeholder: str = loader.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        if self.placeholder is None:
            raise ValueError(f"the tokenizer has no token for image_token_id {self.placeholder_id}")
        self._max_image_edge = loader.max_image_edge
        self._backend = loader.tower.backend
        self._processor = loader.image_processor(processor_class)
        self._levels = _normalized_levels(self._processor).to(
            self._backend.device, self._backend.dtype
        )

    @property
    def image_processor(self) -> Any:
        """transformers'."""
        return self._processor

    @abstractmethod
    def encode(self, tiles: Tensor, grids: Sequence[Grid]) -> Sliced:
        """Tiles, joined along their first dimension, to their `[placeholders, hidden_size]`.

        `grids` has one for each tile, if this family's tiles have any.
        """

    @abstractmethod
    def count_patches(self, tile: Tensor) -> int:
        """Its rows in the tower."""

    @abstractmethod
    def blank_image(self, max_patches: float) -> ImageItem | None:
        """With one tile: the largest that the processor can make within that many, if any."""

    def pixel_values(self, tile: Tensor) -> Tensor:
        """What the processor's rescaling and normalising make of a tile, on the device."""
        codes = self._backend.upload(tile).view(len(tile), 3, -1)
        values = torch.empty_like(codes, dtype=self._levels.dtype)
        # In parts, since an index takes eight bytes.
        for part, out in zip(codes.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
            torch.gather(self._levels.expand(len(part), -1, -1), 2, part.long(), out=out)
        return values.view(tile.shape)

    def _process(self, images: Any, **options: Any) -> Any:
        """The processor's steps between resizing and rescaling. Tiles wait as bytes."""
        skipped = {"do_resize": False, "do_rescale": False, "do_normalize": False}
        return self._processor(images, return_tensors="pt", **skipped, **options)


class TiledVision(Vision):
    """A family whose tiles all have the size of its SigLIP tower."""

    _tower: SiglipTower

    def count_patches(self, tile: Tensor) -> int:
        return self._tower.side**2

    def blank_image(self, max_patches: float) -> ImageItem | None:
        fits = self._tower.side**2 <= max_patches
        return ImageItem("", [self._tower.blank_tile()]) if fits else None


def _normalized_levels(processor: Any) -> Tensor:
    """`[channels, 256]`: the processor's own result for each value of a byte."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        levels = processor.rescale(levels, processor.rescale_factor)
    if processor.do_normalize:
        levels = processor.normalize(levels, processor.image_mean, processor.image_std)
    return torch.tensor(levels[:, 0], dtype=torch.float32)


@dataclass(frozen=True)
class Shim:
    decoder_spec: Callable[[Any], DecoderSpec]  # from transformers' config
    # From the starts of stored tensor names, in any published layout, to those of a text-only
    # Llama (`model.`, `lm_head.`) and to `tower.` and `projector.`.
    renames: Mapping[str, str]
    vision: Callable[[VisionLoader], Vision] | None = None
    video: Callable[[VideoLoader], VideoProcessor] | None = None
