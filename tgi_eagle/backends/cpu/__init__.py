"""The compiled backend. A row's result never depends on the rows beside it, bit for bit."""

from tgi_eagle.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
