"""How much memory this process has needed."""

import resource
import sys


def peak_memory_bytes() -> int:
    """The peak resident set size."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
