"""Backends compute the decoder's operations; models know nothing of paging or kernels."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.cpu import CpuBackend
from tgi_eagle.backends.cpu.library import InstructionSetError
from tgi_eagle.backends.nvidia_driver import driver_fault, has_gpu_device
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.ranks import local_device

logger = logging.getLogger(__name__)


def _cuda(options: ModelOptions) -> Backend:
    from tgi_eagle.backends.cuda import open_gpu  # only then is Triton needed

    return open_gpu(options)


BACKENDS: dict[str, Callable[[ModelOptions], Backend]] = {
    "cuda": _cuda,
    "cpu": lambda options: CpuBackend(rounds_rows=options.dtype is None),
    "reference": lambda options: ReferenceBackend(),
}


@cache  # the process groups and the backend must get the same answer
def _gpu_fault() -> str | None:
    """Why the cuda backend cannot run on this process's GPU, if it cannot."""
    if not torch.cuda.is_available():
        has_cuda = torch.version.cuda is not None
        return "PyTorch finds no NVIDIA GPU" if has_cuda else "this PyTorch is built without CUDA"
    try:
        import triton

        device = local_device("cuda")
        if torch.cuda.get_device_capability(device) < (8, 0):
            return f"it needs Ampere or newer, not {torch.cuda.get_device_name(device)}"
        torch.ones(1, device=device).item()
        triton.runtime.driver.active.get_current_target()  # builds Triton's C helpers
    except Exception as error:  # drivers and compilers have no common base class
        return one_line(error)
    return None


def device_kind(name: str | None) -> str:
    """Where the backend of this name would run. A GPU is never passed over for its driver."""
    if name not in (None, "cuda"):
        return "cpu"
    if (fault := _gpu_fault()) is None:
        return "cuda"
    if cause := driver_fault():
        raise SetupError(f"the GPU cannot be used: {cause}. To do without it, give --backend cpu")
    if name == "cuda":
        raise SetupError(f"the cuda backend cannot run: {fault}; try --backend cpu")
    return "cpu"


def create_backend(name: str | None = None, options: ModelOptions | None = None) -> Backend:
    """The named backend, or the fastest that works on this machine."""
    if device_kind(name) == "cuda":
        name = "cuda"
    if name is None:
        if (torch.cuda.is_available() or has_gpu_device()) and (fault := _gpu_fault()):
            logger.warning("Using the CPU, since the cuda backend cannot run: %s", fault)
        try:
            return BACKENDS["cpu"](options or ModelOptions())
        except InstructionSetError:
            raise
        except SetupError as error:
            logger.warning("Using the slow reference backend: %s", error)
            return ReferenceBackend()
    if name not in BACKENDS:
        raise SetupError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name](options or ModelOptions())
