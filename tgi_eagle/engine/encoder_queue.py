"""The encoder queue: runs the vision tower between steps, a slice of a tile at a time."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt
from tgi_eagle.loading.target import Target

logger = logging.getLogger(__name__)

# Running answers pause this long on a CPU, and then get one step. A GPU takes a tile whole.
SLICE_SECONDS = 0.05


class EncoderQueue:
    """The scheduler chooses whose slice comes next. An image keeps its features in the cache."""

    def __init__(self, target: Target, statistics: EngineStats) -> None:
        self.cache = target.input_processor.image_cache
        self._target = target
        self._statistics = statistics
        self._slices: deque[tuple[Sequence, PlacedImage]] = deque()
        self._begun: dict[ImageItem, Iterator[None]] = {}  # the tile under way of each

    @property
    def has_work(self) -> bool:
        return bool(self._slices)

    def submit(self, sequence: Sequence, placed: PlacedImage) -> None:
        """Asks for the image's next slice."""
        self._slices.append((sequence, placed))

    def step(self) -> None:
        """Encodes one slice. If that fails, so does the sequence that asked for it."""
        sequence, placed = self._slices.popleft()
        if (work := self._begun.pop(placed.image, None)) is None:
            work = _encode_tile(self._target, placed)
            self._statistics.tower_calls += 1
        end = math.inf if self._target.backend.is_async else time.perf_counter() + SLICE_SECONDS
        try:
            for _ in work:
                if time.perf_counter() >= end:
                    self._begun[placed.image] = work
                    break
        except Exception as error:
            logger.exception("An image could not be encoded")
            sequence.fail(f"an image could not be encoded: {one_line(error)}")

    def drop_unwanted(self, sequences: Iterable[Sequence]) -> None:
        """Frees the activations of tiles that none of these waits for."""
        if self._begun:
            wanted = {placed.image for sequence in sequences for placed in sequence.prompt.images}
            self._begun = {image: work for image, work in self._begun.items() if image in wanted}


@torch.inference_mode()
def encode_images(target: Target, prompt: Prompt) -> None:
    """All of them at once, for callers that have no running answers to keep moving."""
    with target.backend.stepping():
        for placed in prompt.images:
            while placed.image.tiles:
                for _ in _encode_tile(target, placed):
                    pass


def _encode_tile(target: Target, placed: PlacedImage) -> Iterator[None]:
    assert target.vision is not None
    image, tiles = placed.image, placed.image.tiles
    features = yield from target.vision.encode(tiles[0], image.grid)
    if image.tiles is not tiles:  # another engine of this target has done it meanwhile
        return
    if image.features is not None:
        features = torch.cat([image.features, features])
    if len(tiles) == 1 and len(features) != len(placed.positions):
        raise RequestError("its features and placeholders differ in number")
    image.features, image.tiles = features, tiles[1:]
