"""Bounds the memory that the work of several threads takes at once."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from tgi_eagle.core.cancellation import raise_if_cancelled
from tgi_eagle.core.memory import release_free_memory

_POLL_SECONDS = 0.1  # how soon a waiter notices that it was cancelled


class WeightedSemaphore:
    """First come, first served. Work above `capacity` runs alone; up to `exempt`, at once."""

    def __init__(self, capacity: int, exempt: int) -> None:
        self._capacity = capacity
        self._exempt = exempt
        self._held = 0
        self._waiters: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, weight: int) -> Iterator[None]:
        raise_if_cancelled()
        if weight <= self._exempt:
            yield
            return
        weight = min(weight, self._capacity)
        self._acquire(weight)
        try:
            yield
        finally:
            release_free_memory()  # before another thread takes its own
            with self._changed:
                self._held -= weight
                self._changed.notify_all()

    def _acquire(self, weight: int) -> None:
        ticket = object()
        with self._changed:
            self._waiters.append(ticket)
            try:
                while self._waiters[0] is not ticket or self._held + weight > self._capacity:
                    self._changed.wait(_POLL_SECONDS)
                    raise_if_cancelled()
                self._held += weight
            finally:
                self._waiters.remove(ticket)
                self._changed.notify_all()
