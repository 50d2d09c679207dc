"""The encoder queue: runs the vision tower, between steps on a CPU and beside them on a GPU."""

import time
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from tgi_eagle.engine.encoder_batches import (
    Batch,
    BatchedEncoder,
    Job,
    Part,
    fail,
    largest_batch,
    next_batch,
    store_features,
)
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt
from tgi_eagle.loading.target import Target

SLICE_SECONDS = 0.05  # Running answers pause this long on a CPU, and then get one step.


class EncoderQueue:
    """An image keeps its tiles until it has their features, which then stay in the cache."""

    def __init__(self, target: Target, statistics: EngineStats) -> None:
        self.cache = target.input_processor.image_cache
        kind = BatchedEncoder if target.backend.is_async else SlicedEncoder
        self._encoder: BatchedEncoder | SlicedEncoder = kind(target, statistics)

    @property
    def has_work(self) -> bool:
        """Whether anything is submitted or in flight."""
        return self._encoder.has_work

    def submit(self, sequence: Sequence, placed: PlacedImage) -> None:
        """Asks for the image's next slice on a CPU. On a GPU, for all of it, however often."""
        self._encoder.submit(sequence, placed)

    def step(self, wait: bool = False) -> None:
        """Encodes one slice on a CPU. On a GPU, collects a finished batch and launches the next.

        `wait` blocks for a batch, when there is nothing else to run. If an image fails, so do the
        sequences that asked for it.
        """
        self._encoder.step(wait)

    def drop_unwanted(self, sequences: Iterable[Sequence]) -> None:
        """Forgets the images that none of these waits for, and frees their activations."""
        self._encoder.drop_unwanted(sequences)


class SlicedEncoder:
    """The encoder queue's work on a CPU. The scheduler chooses whose slice comes next."""

    def __init__(self, target: Target, statistics: EngineStats) -> None:
        self._target = target
        self._statistics = statistics
        self._slices: deque[tuple[Sequence, PlacedImage]] = deque()
        self._begun: dict[ImageItem, Iterator[None]] = {}  # the tile under way of each

    @property
    def has_work(self) -> bool:
        return bool(self._slices)

    def submit(self, sequence: Sequence, placed: PlacedImage) -> None:
        self._slices.append((sequence, placed))

    def step(self, wait: bool) -> None:
        sequence, placed = self._slices.popleft()
        if (work := self._begun.pop(placed.image, None)) is None:
            work = _encode_tile(self._target, placed)
            self._statistics.tower_calls += 1
        end = time.perf_counter() + SLICE_SECONDS
        try:
            for _ in work:
                if time.perf_counter() >= end:
                    self._begun[placed.image] = work
                    break
        except Exception as error:
            fail([sequence], error)

    def drop_unwanted(self, sequences: Iterable[Sequence]) -> None:
        if self._begun:
            wanted = {placed.image for sequence in sequences for placed in sequence.prompt.images}
            self._begun = {image: work for image, work in self._begun.items() if image in wanted}


@torch.inference_mode()
def encode_images(target: Target, prompt: Prompt) -> None:
    """All of them at once, for callers that have no running answers to keep moving."""
    with target.backend.stepping():
        if target.backend.is_async and target.vision is not None:
            jobs = {each.image: Job(each.image, len(each.positions)) for each in prompt.images}
            while parts := next_batch(target.vision, jobs.values()):
                for part, features in zip(parts, Batch(target, parts).collect(), strict=True):
                    store_features(part, features)
            return
        for placed in prompt.images:
            while placed.image.tiles:
                for _ in _encode_tile(target, placed):
                    pass


@torch.inference_mode()
def probe_towers(target: Target) -> None:
    """Encodes the largest batch that can come, so that its memory can be measured.

    That memory stays with the side stream: it adds to a step's, and they cannot share it.
    """
    if target.vision is not None:
        with target.backend.stepping():
            Batch(target, largest_batch(target.vision)).collect()


def _encode_tile(target: Target, placed: PlacedImage) -> Iterator[None]:
    assert target.vision is not None
    image, tiles = placed.image, placed.image.tiles
    features = yield from target.vision.encode(tiles[0], [image.grid] if image.grid else [])
    store_features(Part(Job(image, len(placed.positions)), tiles, count=1), features)
