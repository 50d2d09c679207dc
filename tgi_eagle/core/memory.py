"""How much memory this process has needed, and how it gives some back."""

import ctypes
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # malloc.h
_CGROUP = Path("/sys/fs/cgroup")


def peak_memory_bytes() -> int:
    """The peak resident set size."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def available_memory() -> int:
    return min(psutil.virtual_memory().available, _container_headroom())


def prefer_for_oom_kill() -> None:
    """If the machine runs out of memory, Linux ends this process before the shard."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _container_headroom() -> int:
    """What cgroup v2's limit leaves, which psutil does not see. Cached files can be dropped."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        counts = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        return limit - int(counts["anon"]) - int(counts["shmem"])
    except (OSError, KeyError, ValueError):  # with no limit, the file says "max"
        return sys.maxsize


def release_free_memory() -> None:
    """glibc keeps what each thread has freed for that thread's later use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def share_one_heap() -> None:
    """Or each thread that has read a large request would keep its own tens of megabytes."""
    _set_malloc_option(_M_ARENA_MAX, 1)


def unmap_large_blocks() -> None:
    """Large blocks go back to the system as they are freed. Too slow for a model's tensors."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 1 << 20)


def keep_large_blocks() -> None:
    """For training, whose updates would otherwise fault their large tensors' pages in anew."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def _set_malloc_option(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
