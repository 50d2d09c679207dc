"""The store of what a shard has served: a private folder of feature files, of bounded size and age.

`traffic_files` reads it, and so does `train --features`.
"""

import errno
import json
import logging
import os
import shutil
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tgi_eagle.core.errors import SetupError
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.learn.private_files import (
    FolderLock,
    check_own_folder,
    make_private_folder,
    write_private_file,
)
from tgi_eagle.learn.traffic_files import StoredSample, list_samples
from tgi_eagle.learn.traffic_manifest import check_manifest, traffic_manifest
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.settings import DISK_BYTES_PER_WEIGHT
from tgi_eagle.train.store import MANIFEST

logger = logging.getLogger(__name__)

LOOKBACK = 256  # a sample has at most this many tokens before its answer
MAX_ANSWER_TOKENS = 512  # of a sample; a longer answer goes on in the next

_REPORT_SECONDS = 600
_SPARE_BYTES = 64 << 20


class TrafficCounts(NamedTuple):
    """Named as in `LearningStatus`."""

    stored_answers: int = 0
    stored_tokens: int = 0
    stored_bytes: int = 0
    dropped_answers: int = 0


class _File(NamedTuple):
    size: int
    written: float  # seconds since the epoch


class TrafficStore:
    """One thread at a time adds and sweeps. `counts` and `count_drop` are for any thread."""

    def __init__(
        self,
        folder: Path,
        target: Target,
        aux_layer_ids: Sequence[int],
        max_bytes: int,
        max_age_seconds: float,
    ) -> None:
        """`folder` is `DIR/traffic`. All of `DIR` is locked until `close`."""
        self.folder = folder
        self.aux_layer_ids = tuple(aux_layer_ids)
        self.max_bytes = max_bytes
        self.max_age_seconds = max_age_seconds
        self.spare_bytes = _room_for_draft(target.spec)  # of the disk, which it leaves free
        self.counts = TrafficCounts()
        self._manifest = traffic_manifest(target, self.aux_layer_ids)
        self._files: OrderedDict[StoredSample, _File] = OrderedDict()  # the oldest first
        self._keys: set[str] = set()
        self._serial = 0
        self._is_failing = False  # as far as the log has said
        self._next_report = 0.0
        self._counting = threading.Lock()
        self._lock = FolderLock(folder.parent)
        self._is_closed = False
        try:
            self._open(target)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SetupError(f"{folder} cannot be used: {error.strerror}") from error
            raise

    def leave_room_for(self, weights: int) -> None:
        """For a draft that is larger than usual. Any thread may call it."""
        self.spare_bytes = max(self.spare_bytes, _SPARE_BYTES + DISK_BYTES_PER_WEIGHT * weights)

    def close(self) -> None:
        self._is_closed = True
        self._lock.release()

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def add(self, features: Features, key: str, part: int = 0) -> None:
        """A `key` is stored only once. A sample that cannot be written is dropped."""
        if key in self._keys or self._is_closed:
            return
        content = features.to_bytes()
        self._serial = max(self._serial + 1, time.time_ns() // 1000)
        tokens = len(features.answer_positions)
        sample = StoredSample(
            self._serial, features.subject, key, part, tokens, zlib.crc32(content)
        )
        try:
            self._prepare_folder()
            self._make_room(len(content))
            write_private_file(self.folder / sample.name, content)
        except (OSError, SetupError) as error:
            self.count_drop()
            self._report(error)
            return
        self._remember(sample, _File(len(content), time.time()))
        if self._is_failing:
            self._is_failing = False
            logger.info("Traffic is stored in %s again", self.folder)

    def count_drop(self) -> None:
        with self._counting:
            self.counts = self.counts._replace(dropped_answers=self.counts.dropped_answers + 1)

    def sweep(self) -> None:
        """Deletes what is too old or too much, and forgets what somebody else has deleted."""
        try:
            for sample in self._files.keys() - list_samples(self.folder):
                self._forget(sample)
            oldest = time.time() - self.max_age_seconds
            for sample in [each for each, file in self._files.items() if file.written < oldest]:
                self._delete(sample)
            self._shrink_to(self.max_bytes)
        except OSError as error:
            self._report(error)

    def _open(self, target: Target) -> None:
        self._lock.hold()
        if os.path.lexists(self.folder):
            check_own_folder(self.folder)
            is_usable = check_manifest(self.folder, self._manifest, target)
            make_private_folder(self.folder)
            self._take_stock(is_usable)
        try:
            self._prepare_folder()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            self._report(error)  # a full disk must not keep the server from starting
        self.sweep()

    def _take_stock(self, is_usable: bool) -> None:
        for path in self.folder.glob(".*.partial"):
            if path.stem[1:] == MANIFEST or StoredSample.from_name(path.stem[1:]):
                path.unlink()
        now = time.time()
        for sample in list_samples(self.folder):
            found = (self.folder / sample.name).stat()
            self._remember(sample, _File(found.st_size, min(found.st_mtime, now)))
            self._serial = sample.serial
        if not is_usable:
            self._shrink_to(-1)
            (self.folder / MANIFEST).unlink(missing_ok=True)

    def _prepare_folder(self) -> None:
        """Before each write, since deleting the folder is how an operator wipes it."""
        self._lock.hold()
        make_private_folder(self.folder)
        if not (self.folder / MANIFEST).exists():
            content = json.dumps(self._manifest, indent=2).encode()
            write_private_file(self.folder / MANIFEST, content)

    def _make_room(self, size: int) -> None:
        """A disk that something else has filled costs new samples, and not the old ones."""
        if size > self.max_bytes:
            raise SetupError("one answer takes more than --learn-max-gib")
        usable = shutil.disk_usage(self.folder).free - self.spare_bytes
        room = self.counts.stored_bytes + usable
        if usable < 0 or size > room:
            raise SetupError(
                f"the disk's last {self.spare_bytes >> 20} MiB are left free for the draft"
            )
        self._shrink_to(min(self.max_bytes, room) - size)

    def _shrink_to(self, size: int) -> None:
        while self._files and self.counts.stored_bytes > size:
            self._delete(next(iter(self._files)))

    def _delete(self, sample: StoredSample) -> None:
        with suppress(FileNotFoundError):
            (self.folder / sample.name).unlink()
        self._forget(sample)

    def _remember(self, sample: StoredSample, file: _File) -> None:
        self._files[sample] = file
        self._keys.add(sample.key)
        self._count(sample, file, sign=1)

    def _forget(self, sample: StoredSample) -> None:
        self._keys.discard(sample.key)
        self._count(sample, self._files.pop(sample), sign=-1)

    def _count(self, sample: StoredSample, file: _File, sign: int) -> None:
        with self._counting:
            answers, tokens, size, dropped = self.counts
            self.counts = TrafficCounts(
                answers if sample.part else answers + sign,
                tokens + sign * sample.answer_tokens,
                size + sign * file.size,
                dropped,
            )

    def _report(self, error: Exception) -> None:
        """Once until a write has worked again, and seldom if writes fail and work by turns."""
        if not self._is_failing and time.monotonic() >= self._next_report:
            self._is_failing, self._next_report = True, time.monotonic() + _REPORT_SECONDS
            reason = error.strerror if isinstance(error, OSError) else error
            logger.warning("Traffic is not being stored in %s: %s", self.folder, reason)


def _room_for_draft(spec: DecoderSpec) -> int:
    """A draft is about one of the target's layers, with an input twice as wide."""
    weights = spec.hidden_size * (10 * spec.hidden_size + 3 * spec.intermediate_size)
    return _SPARE_BYTES + DISK_BYTES_PER_WEIGHT * weights
