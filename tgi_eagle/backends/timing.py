"""Times work whose calls may return before the device has done it."""

import time
from collections.abc import Callable
from statistics import median

from tgi_eagle.backends.base import Backend

_TIMED_RUNS = 3


def time_call(work: Callable[[], object], backend: Backend) -> float:
    """Seconds, from an idle device until it is idle again."""
    backend.wait()
    started = time.perf_counter()
    work()
    backend.wait()
    return time.perf_counter() - started


def warm_median(timed: Callable[[], float]) -> float:
    """The first run does not count, since it may compile kernels or upload a graph."""
    timed()
    return median(timed() for _ in range(_TIMED_RUNS))
