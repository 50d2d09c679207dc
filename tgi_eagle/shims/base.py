"""What a shim consists of."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tgi_eagle.inputs.vision import ImageProcessor
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.loader import TowerLoader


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

    def __init__(self, loader: VisionLoader) -> None:
        self.placeholder_id: int = loader.config.image_token_id
        self.placeholder: str = loader.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        if self.placeholder is None:
            raise ValueError(f"the tokenizer has no token for image_token_id {self.placeholder_id}")
        self._max_image_edge = loader.max_image_edge
        self._backend = loader.tower.backend

    @abstractmethod
    def encode(self, tile: Tensor, grid: tuple[int, int] | None) -> Sliced:
        """One of an `ImageItem`'s tiles, to its `[placeholders, hidden_size]`."""

    def _on_device(self, pixels: Tensor) -> Tensor:
        return self._backend.upload(pixels).to(self._backend.dtype)


@dataclass(frozen=True)
class Shim:
    decoder_spec: Callable[[Any], DecoderSpec]  # from transformers' config
    # From the starts of stored tensor names, in any published layout, to those of a text-only
    # Llama (`model.`, `lm_head.`) and to `tower.` and `projector.`.
    renames: Mapping[str, str]
    vision: Callable[[VisionLoader], Vision] | None = None
