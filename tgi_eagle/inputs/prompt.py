"""A tokenized prompt with its images and positions."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgi_eagle.core.step import RotaryLayout, RotaryPosition


def linear_layout(position: int) -> RotaryPosition:
    return position, position, position


class ImageItem:
    """A preprocessed image. Several prompts may share one, and then it is encoded once."""

    def __init__(
        self,
        text: str,
        pixels: Iterable[Tensor],  # the vision tower's inputs, one for each call
        encode: Callable[[Tensor], Tensor],
        grid: tuple[int, int] | None = None,
    ) -> None:
        self.text = text  # the placeholders and markers that stand for it in the prompt
        self.grid = grid  # height and width in placeholders, for families with M-RoPE
        self.digest = secrets.token_bytes(32)  # of its file, if known; otherwise like no other
        self._pixels = list(pixels)
        self._encode = encode
        self._features: Tensor | None = None

    @property
    def encoded(self) -> bool:
        return not self._pixels

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in [*self._pixels, self._features] if part is not None)

    @torch.inference_mode()
    def encode_more(self) -> None:
        """Calls the vision tower once."""
        more = self._encode(self._pixels[0])
        self._features = more if self._features is None else torch.cat([self._features, more])
        del self._pixels[0]

    def features(self) -> Tensor:
        """The embeddings of its placeholders, `[placeholders, hidden_size]`."""
        while not self.encoded:
            self.encode_more()
        assert self._features is not None
        return self._features


@dataclass(frozen=True)
class PlacedImage:
    image: ImageItem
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

    def blank_images(self, states: Tensor, start: int) -> None:
        """Zeroes the placeholders' rows in a run of states from `start`."""
        stop = start + len(states)
        for placed in self.images_between(start, stop):
            states[torch.tensor(placed.positions[placed.between(start, stop)]) - start] = 0
