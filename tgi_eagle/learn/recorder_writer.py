"""The thread that writes samples to the store, and keeps it within its bounds while idle."""

import logging
import threading
import time
from collections import deque

from tgi_eagle.backends.base import Norm
from tgi_eagle.learn.recorder_sample import PendingSample
from tgi_eagle.learn.traffic import TrafficStore

logger = logging.getLogger(__name__)

QUEUE_BYTES = 256 << 20
SWEEP_SECONDS = 60.0
# A busy GPU could rewrite the store in seconds, which would wear out the disk and teach no more.
BYTES_PER_SECOND = 8 << 20
LEAST_BURST_BYTES = 1 << 30


class SampleWriter:
    def __init__(self, store: TrafficStore, final_norm: Norm) -> None:
        assert final_norm.bias is None
        self._store = store
        self._norm_weight, self._norm_eps = final_norm.weight.cpu().numpy(), final_norm.eps
        self._queue: deque[PendingSample] = deque()  # the first is being written
        self._queued_bytes = 0
        self._changed = threading.Condition()  # never held during a write
        self._is_closed = self._has_failed = False
        self._burst_seconds = max(store.max_bytes, LEAST_BURST_BYTES) / BYTES_PER_SECOND
        self._paid_until = time.monotonic()  # when the writes so far would end, at that rate
        self._thread = threading.Thread(target=self._run, name="traffic-writer", daemon=True)
        self._thread.start()

    @property
    def wants_more(self) -> bool:
        return self._paid_until - time.monotonic() < self._burst_seconds

    def submit(self, sample: PendingSample) -> None:
        """It never waits: a sample that finds the queue full is dropped."""
        with self._changed:
            is_full = self._queue and self._queued_bytes + sample.size_bytes > QUEUE_BYTES
            if is_full or self._is_closed:
                self._store.count_drop()
                return
            self._queue.append(sample)
            self._queued_bytes += sample.size_bytes
            self._changed.notify_all()

    def flush(self, timeout: float | None = None) -> bool:
        """Waits for the queue to empty, and returns whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, timeout)

    def close(self, timeout: float) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(timeout)

    def _run(self) -> None:
        period = min(SWEEP_SECONDS, max(self._store.max_age_seconds / 10, 0.1))
        next_sweep = time.monotonic() + period
        while self._queue or not self._is_closed:
            with self._changed:
                timeout = next_sweep - time.monotonic()
                self._changed.wait_for(lambda: self._queue or self._is_closed, timeout)
            if time.monotonic() >= next_sweep:
                self._store.sweep()
                next_sweep = time.monotonic() + period
            if self._queue:
                self._write_first()

    def _write_first(self) -> None:
        try:
            self._write(self._queue[0])
        except Exception:  # out of memory, say. Old samples must still expire.
            self._store.count_drop()
            if not self._has_failed:
                self._has_failed = True
                logger.exception("An answer could not be stored")
        with self._changed:
            self._queued_bytes -= self._queue.popleft().size_bytes
            self._changed.notify_all()

    def _write(self, sample: PendingSample) -> None:
        if (key := sample.key) in self._store:
            return
        features = sample.features(self._norm_weight, self._norm_eps)
        if features is None:
            self._store.count_drop()
            return
        self._store.add(features, key, sample.part)
        seconds = sample.size_bytes / BYTES_PER_SECOND
        self._paid_until = max(self._paid_until, time.monotonic()) + seconds
