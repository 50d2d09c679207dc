"""The vision tower on a GPU: tiles of many images in one pass, on a stream beside the steps."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage
from tgi_eagle.loading.target import Target
from tgi_eagle.shims.base import Vision
from tgi_eagle.towers.encoder import run_whole

logger = logging.getLogger(__name__)

# Of one pass. The first bounds its memory, though a larger tile still goes, alone. The second
# bounds the host's work, as each tile is an upload.
MAX_PATCHES = 32_768
MAX_TILES = 32


@dataclass(eq=False)
class Job:
    """An image to encode."""

    image: ImageItem
    placeholders: int
    sequences: set[Sequence] = field(default_factory=set)  # those that fail if it does
    is_suspect: bool = False  # it was in a batch that failed, so its tiles go one by one


@dataclass(frozen=True)
class Part:
    """An image's share of a batch."""

    job: Job
    tiles: list[Tensor]  # all that the image had left, of which the batch has the first
    count: int


class Batch:
    """Launched as it is made."""

    def __init__(self, target: Target, parts: list[Part]) -> None:
        assert target.vision is not None
        self.parts = parts
        self._backend, self._vision = target.backend, target.vision
        self.features = target.backend.side_stream.launch(self._encode)

    def collect(self) -> list[Tensor]:
        """Waits for each part's features.

        They are copies, so that a cached image keeps neither its neighbours' features alive nor a
        block of the side stream's memory, which the next large batch needs in one piece.
        """
        features = self.features.result()
        patches = [part.count * self._vision.count_patches(part.tiles[0]) for part in self.parts]
        sizes = [len(features) * own // sum(patches) for own in patches]
        return [own.clone() for own in features.split_with_sizes(sizes)]

    def _encode(self) -> Tensor:
        backend, vision = self._backend, self._vision
        images = [part.job.image for part in self.parts for _ in range(part.count)]
        grids = [image.grid for image in images if image.grid]
        tiles = [backend.upload(tile) for part in self.parts for tile in part.tiles[: part.count]]
        encoding = vision.encode(tiles[0] if len(tiles) == 1 else torch.cat(tiles), grids)
        del tiles
        return run_whole(encoding)


class BatchedEncoder:
    """The encoder queue's work on a GPU. One batch is in flight at a time."""

    def __init__(self, target: Target, statistics: EngineStats) -> None:
        self._target = target
        self._statistics = statistics
        self._jobs: dict[ImageItem, Job] = {}  # the oldest first, those in flight too
        self._batch: Batch | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._jobs) or self._batch is not None

    def submit(self, sequence: Sequence, placed: PlacedImage) -> None:
        job = self._jobs.setdefault(placed.image, Job(placed.image, len(placed.positions)))
        job.sequences.add(sequence)

    def step(self, wait: bool) -> None:
        if self._batch is None:
            self._launch()
        if self._batch is not None and (wait or self._batch.features.is_done()):
            batch, self._batch = self._batch, None
            self._collect(batch)
            del batch  # its features, before the next takes its memory
            self._launch()

    def drop_unwanted(self, sequences: Iterable[Sequence]) -> None:
        """A batch in flight cannot be stopped, so its images will get their features."""
        if self._jobs:
            alive = set(sequences)
            for job in self._jobs.values():
                job.sequences &= alive
            self._jobs = {image: job for image, job in self._jobs.items() if job.sequences}

    def _launch(self) -> None:
        assert self._target.vision is not None
        self._jobs = {image: job for image, job in self._jobs.items() if image.tiles}
        if parts := next_batch(self._target.vision, self._jobs.values()):
            try:
                self._batch = Batch(self._target, parts)
            except Exception as error:
                self._recover(parts, error)

    def _collect(self, batch: Batch) -> None:
        try:
            collected = batch.collect()
        except Exception as error:
            self._recover(batch.parts, error)
            return
        for part, features in zip(batch.parts, collected, strict=True):
            self._statistics.tower_calls += part.count
            try:
                store_features(part, features)
            except Exception as error:
                self._fail(part.job, error)

    def _recover(self, parts: list[Part], error: Exception) -> None:
        """Only a tile that fails alone is at fault."""
        tiles = sum(part.count for part in parts)
        if tiles == 1:
            self._fail(parts[0].job, error)
            return
        logger.warning("A batch of %d tiles failed, so each goes alone: %s", tiles, one_line(error))
        for part in parts:
            part.job.is_suspect = True

    def _fail(self, job: Job, error: Exception) -> None:
        # Its image may have been dropped in flight, and submitted anew.
        fail(self._jobs.pop(job.image, job).sequences, error)


def next_batch(vision: Vision, jobs: Iterable[Job]) -> list[Part]:
    """The first job's next tile, whatever its size, and all later tiles that fit beside it."""
    parts: list[Part] = []
    room, places = MAX_PATCHES, MAX_TILES
    for job in jobs:
        if not (tiles := job.image.tiles):
            continue
        patches = vision.count_patches(tiles[0])  # an image's tiles are alike
        count = min(len(tiles), places, room // patches)
        if not parts and (job.is_suspect or count == 0):
            return [Part(job, tiles, 1)]
        if count and not job.is_suspect:
            parts.append(Part(job, tiles, count))
            room, places = room - count * patches, places - count
    return parts


def largest_batch(vision: Vision) -> list[Part]:
    """Blank images, with as many patches as `next_batch` can ever choose."""
    jobs: list[Job] = []
    room = math.inf
    while len(jobs) < MAX_TILES and (image := vision.blank_image(room)):
        jobs.append(Job(image, placeholders=0))
        room = (room if jobs[1:] else MAX_PATCHES) - vision.count_patches(image.tiles[0])
    return next_batch(vision, jobs)


def store_features(part: Part, features: Tensor) -> None:
    image = part.job.image
    if image.tiles is not part.tiles:  # another engine of this target has done it meanwhile
        return
    placeholders, tile_rows = part.job.placeholders, len(features) // part.count
    start = placeholders - len(part.tiles) * tile_rows  # an image's tiles are alike
    if image.features is None and start != 0:
        raise RequestError("its features and placeholders differ in number")
    if len(features) == placeholders:
        image.features = features
    else:  # joining them piece by piece would copy a long video's hundreds of times
        if image.features is None:
            image.features = features.new_empty((placeholders, *features.shape[1:]))
        image.features[start : start + len(features)] = features
    image.tiles = part.tiles[part.count :]


def fail(sequences: Iterable[Sequence], error: Exception) -> None:
    logger.error("An image could not be encoded", exc_info=error)
    for sequence in sequences:
        sequence.fail(f"an image could not be encoded: {one_line(error)}")
