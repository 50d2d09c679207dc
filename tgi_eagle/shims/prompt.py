"""A tokenized prompt with its images and positions."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgi_eagle.core.step import RotaryLayout, RotaryPosition


def linear_layout(position: int) -> RotaryPosition:
    return position, position, position


class PromptImage:
    """A preprocessed image. Several prompts may share one, and then it is encoded once."""

    def __init__(
        self, text: str, encode: Callable[[], Tensor], grid: tuple[int, int] | None = None
    ) -> None:
        self.text = text  # the placeholders and markers that stand for it in the prompt
        self.grid = grid  # height and width in placeholders, for families with M-RoPE
        self._source: Callable[[], Tensor] | Tensor = encode

    def features(self) -> Tensor:
        """The embeddings of its placeholders, `[placeholders, hidden_size]`."""
        if not isinstance(self._source, Tensor):
            with torch.inference_mode():
                self._source = self._source()  # which also lets go of the pixels
        return self._source


@dataclass(frozen=True)
class PlacedImage:
    image: PromptImage
    positions: list[int]  # logical positions of its placeholders, ascending

    def between(self, start: int, stop: int) -> slice:
        """Which of its placeholders lie in a range of positions."""
        return slice(bisect_left(self.positions, start), bisect_left(self.positions, stop))


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[PlacedImage] = field(default_factory=list)
    rotary: RotaryLayout = linear_layout  # defined beyond the prompt too
    bidirectional: list[range] = field(default_factory=list)

    def images_between(self, start: int, stop: int) -> list[PlacedImage]:
        return [placed for placed in self.images if placed.positions[placed.between(start, stop)]]

    def overlay_images(self, embeddings: Tensor, start: int) -> None:
        """Puts image features over the placeholders in the embeddings of a run from `start`."""
        stop = start + len(embeddings)
        for placed in self.images_between(start, stop):
            part = placed.between(start, stop)
            embeddings[torch.tensor(placed.positions[part]) - start] = placed.image.features()[part]
