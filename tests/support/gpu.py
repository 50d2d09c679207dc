"""The cuda backend on a real GPU, or its logic on the CPU, with doubles for what needs hardware."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.loading.target import load_target

PLACES = [
    pytest.param("cpu", marks=pytest.mark.interpreted),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    """Counts the calls by our code that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_code
        is_mask = function.__name__ == "__getitem__" and getattr(args[1], "dtype", 0) == torch.bool
        if (function.__name__ in _READS or is_mask) and "/tgi_eagle/" in caller.co_filename:
            self.calls.append(f"{caller.co_name}: {function.__name__}")
        return function(*args, **kwargs or {})


def cuda_backend(place, dtype=None):
    pytest.importorskip("triton")
    from tgi_eagle.backends.cuda import CudaBackend, open_gpu

    if place == "gpu":
        name = str(dtype or torch.float16).removeprefix("torch.")
        return open_gpu(ModelOptions(dtype=name))
    from tests.support.graph_double import RecorderDouble

    backend = CudaBackend(torch.device("cpu"), dtype or torch.float32, RecorderDouble)
    backend.free_memory, backend.peak_scratch = lambda: 1 << 26, lambda: 0
    return backend


def cuda_target(zoo, family, place, dtype=None, **options):
    backend = cuda_backend(place, dtype)
    backend.flash_rows = 20
    return load_target(ModelOptions(str(zoo.folder(family)), **options), backend)
