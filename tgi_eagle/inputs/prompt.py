"""A tokenized prompt with its images and positions."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from tgi_eagle.core.step import RotaryLayout, RotaryPosition

Grid = tuple[int, int]  # an image's height and width, in placeholders

_TOKEN_BYTES = 36  # a Python integer, and the pointer to it


def linear_layout(position: int) -> RotaryPosition:
    return position, position, position


@dataclass(eq=False)
class ImageItem:
    """A preprocessed image or video. Several prompts may share one, and then it is encoded once."""

    text: str  # the placeholders and markers that stand for it in the prompt
    tiles: list[Tensor]  # those still to be encoded; uint8, [1 or patches, channels, ...]
    grid: Grid | None = None  # of each tile, for M-RoPE
    # [placeholders, hidden_size], once no tile is left. DeepStack's vectors follow in more columns.
    features: Tensor | None = None
    is_video: bool = False
    times: tuple[int, ...] = ()  # of a video's tiles on M-RoPE's time axis, if they share an origin
    # Of its file, if that is known; otherwise like no other.
    digest: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in [*self.tiles, self.features] if part is not None)


@dataclass(frozen=True)
class PlacedImage:
    image: ImageItem
    positions: list[int]  # logical positions of its placeholders, ascending

    def between(self, start: int, stop: int) -> slice:
        """Which of its placeholders lie in a range of positions."""
        return slice(bisect_left(self.positions, start), bisect_left(self.positions, stop))

    def runs(self, start: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """Each run of consecutive placeholders in a range: its rows from `start`, and its features.

        A GPU takes slices without the upload, and the wait, that a list of indices would need.
        """
        positions, part = self.positions, self.between(start, stop)
        first = part.start
        while first < part.stop:
            # A position less its index never falls, and is constant along a run.
            lag = positions[first] - first
            end = bisect_right(range(part.stop), lag, first, key=lambda i: positions[i] - i)
            yield slice(first + lag - start, end + lag - start), slice(first, end)
            first = end


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[PlacedImage] = field(default_factory=list)
    rotary: RotaryLayout = linear_layout  # defined beyond the prompt too
    bidirectional: list[range] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        """Roughly."""
        images = sum(placed.image.size_bytes for placed in self.images)
        return images + _TOKEN_BYTES * len(self.tokens)

    def images_between(self, start: int, stop: int) -> list[PlacedImage]:
        return [placed for placed in self.images if placed.positions[placed.between(start, stop)]]

    def overlay_images(self, embeddings: Tensor, start: int) -> None:
        """Puts image features over the placeholders in the embeddings of a run from `start`.

        A draft's embeddings have no columns for DeepStack's vectors, so they get none.
        """
        stop = start + len(embeddings)
        for placed in self.images_between(start, stop):
            features = placed.image.features
            assert features is not None and not placed.image.tiles
            for rows, part in placed.runs(start, stop):
                embeddings[rows] = features[part, : embeddings.shape[1]]

    def blank_images(self, states: Tensor, start: int) -> None:
        """Zeroes the placeholders' rows in a run of states from `start`."""
        stop = start + len(states)
        for placed in self.images_between(start, stop):
            for rows, _ in placed.runs(start, stop):
                states[rows].zero_()
