"""Backends compute the decoder's operations; models know nothing of paging or kernels."""

import logging
from collections.abc import Callable

import torch

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.cpu import CpuBackend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions

logger = logging.getLogger(__name__)


def _cuda(options: ModelOptions) -> Backend:
    from tgi_eagle.backends.cuda import open_gpu  # only then is Triton needed

    return open_gpu(options)


BACKENDS: dict[str, Callable[[ModelOptions], Backend]] = {
    "cuda": _cuda,
    "cpu": lambda options: CpuBackend(),
    "reference": lambda options: ReferenceBackend(),
}


def device_kind(name: str | None) -> str:
    """Where the backend of this name would run."""
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("the cuda backend needs an NVIDIA GPU, and PyTorch finds none")
    return "cuda" if name in ("cuda", None) and torch.cuda.is_available() else "cpu"


def create_backend(name: str | None = None, options: ModelOptions | None = None) -> Backend:
    """The named backend, or the fastest that this machine has."""
    if device_kind(name) == "cuda":
        name = "cuda"
    if name is None:
        try:
            return CpuBackend()
        except SetupError as error:
            logger.warning("Using the slow reference backend: %s", error)
            return ReferenceBackend()
    if name not in BACKENDS:
        raise SetupError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name](options or ModelOptions())
