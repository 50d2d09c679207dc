"""How much memory this process has needed, and how it gives some back."""

import ctypes
import resource
import sys


def peak_memory_bytes() -> int:
    """The peak resident set size."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_free_memory() -> None:
    """glibc keeps what each thread has freed for that thread's later use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
