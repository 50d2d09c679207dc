"""The encoder queue: runs the vision tower between steps, a tile at a time."""

import logging
from collections import deque

import torch

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import PlacedImage, Prompt
from tgi_eagle.loading.target import Target

logger = logging.getLogger(__name__)


class EncoderQueue:
    """The scheduler chooses whose tile comes next. An image keeps its features in the cache."""

    def __init__(self, target: Target, statistics: EngineStats) -> None:
        self.cache = target.input_processor.image_cache
        self._target = target
        self._statistics = statistics
        self._tiles: deque[tuple[Sequence, PlacedImage]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._tiles)

    def submit(self, sequence: Sequence, placed: PlacedImage) -> None:
        """Asks for the image's next tile."""
        self._tiles.append((sequence, placed))

    def step(self) -> None:
        """Encodes one tile. If that fails, so does the sequence that asked for it."""
        sequence, placed = self._tiles.popleft()
        self._statistics.tower_calls += 1
        try:
            _encode_tile(self._target, placed)
        except Exception as error:
            logger.exception("An image could not be encoded")
            sequence.fail(f"an image could not be encoded: {one_line(error)}")


def encode_images(target: Target, prompt: Prompt) -> None:
    """All of them at once, for callers that have no running answers to keep moving."""
    for placed in prompt.images:
        while placed.image.tiles:
            _encode_tile(target, placed)


@torch.inference_mode()
def _encode_tile(target: Target, placed: PlacedImage) -> None:
    assert target.vision is not None
    image = placed.image
    features = target.vision.encode(image.tiles[0], image.grid)
    if image.features is not None:
        features = torch.cat([image.features, features])
    if len(image.tiles) == 1 and len(features) != len(placed.positions):
        raise RequestError("its features and placeholders differ in number")
    image.features, image.tiles = features, image.tiles[1:]
