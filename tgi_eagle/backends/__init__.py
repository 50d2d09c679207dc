"""Backends compute the decoder's operations; models know nothing of paging or kernels."""

import logging
from collections.abc import Callable

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.cpu import CpuBackend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError

logger = logging.getLogger(__name__)

BACKENDS: dict[str, Callable[[], Backend]] = {"cpu": CpuBackend, "reference": ReferenceBackend}


def create_backend(name: str | None = None) -> Backend:
    """The named backend, or the fastest that this installation has."""
    if name is None:
        try:
            return CpuBackend()
        except SetupError as error:
            logger.warning("Using the slow reference backend: %s", error)
            return ReferenceBackend()
    if name not in BACKENDS:
        raise SetupError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name]()
