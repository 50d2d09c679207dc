"""A fake GPU behind `torch.cuda`, on which the cuda backend runs as it would on a real one.

It knows one device and one thread. It checks neither the backward pass nor which types a
GPU's kernels take, and cannot run under `vmap`.
"""

import gc
import inspect
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.fake_device import DEVICE, DeviceError, FakeGpu
from tests.support.fake_tensors import CudaTensors, is_on_device, place_of
from tests.support.graph_double import Graph, _Capture, kernel_launches


@contextmanager
def fake_cuda(runs_kernel=lambda name: True, total_bytes=1 << 28):
    """Yields the `FakeGpu`. A kernel that does not run is checked, and leaves its outputs zero."""
    gpu = FakeGpu(total_bytes)

    def launch(kernel, run, tensors):
        if not all(map(is_on_device, tensors)):
            gpu.fail(f"the kernel `{kernel.__name__}` is given a tensor on the host")
        gpu.note("launch")
        gpu.run([place_of(tensor) for tensor in tensors])
        if runs_kernel(kernel.__name__):
            run()

    with ExitStack() as stack:
        for name, double in _doubles(gpu).items():
            checked = _with_signature(getattr(torch.cuda, name), double, gpu)
            stack.enter_context(mock.patch.object(torch.cuda, name, checked))
        gc.freeze()  # the backend collects often, and a test process's heap is large
        stack.callback(gc.unfreeze)
        backends = torch.backends.cuda
        stack.callback(backends.enable_cudnn_sdp, backends.cudnn_sdp_enabled())
        stack.enter_context(kernel_launches(launch))
        stack.enter_context(CudaTensors(gpu))
        yield gpu
    if gpu.errors:
        raise DeviceError(gpu.errors[0])


def _with_signature(real, double, gpu):
    """The installed PyTorch decides which calls are valid, and names their arguments."""
    signature = inspect.signature(real)

    def call(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        if (device := arguments.pop("device", None)) not in (None, 0, DEVICE):
            gpu.fail(f"{device} is not the GPU")
        return double(**arguments)

    if inspect.isclass(real):  # a module that is imported meanwhile may use it in an annotation
        return type(real.__name__, (), {"__new__": lambda _, *args, **kw: call(*args, **kw)})
    return call


def _doubles(gpu):
    """By their names in `torch.cuda`. They are not given the device."""
    return {
        "device_count": lambda: 1,
        "set_device": lambda: None,
        "device": nullcontext,
        "get_device_name": lambda: "a fake GPU",
        "get_device_properties": lambda: SimpleNamespace(multi_processor_count=2),
        "synchronize": gpu.synchronize,
        "Stream": lambda priority=0: gpu.new_stream(priority),
        "stream": gpu.on_stream,
        "current_stream": lambda: gpu.stream,
        "CUDAGraph": partial(_CudaGraph, gpu),
        "graph": partial(_capture, gpu),
        "graph_pool_handle": lambda: (0, len(gpu.streams)),
        "empty_cache": lambda: None,
        "mem_get_info": lambda: (gpu.total_bytes - gpu.allocated, gpu.total_bytes),
        "memory_allocated": lambda: gpu.allocated,
        "max_memory_allocated": lambda: gpu.peak,
        "reset_peak_memory_stats": lambda: setattr(gpu, "peak", gpu.allocated),
    }


class _CudaGraph:
    def __init__(self, gpu):
        self._gpu = gpu
        self.reset()

    def reset(self):
        self.graph, self.blocks = None, set()

    def replay(self):
        if self.graph is None:
            self._gpu.fail("a graph is replayed that holds no capture")
        self._gpu.note("replay")
        self._gpu.run(self.blocks)
        calls = len(self._gpu.calls)
        self.graph.replay()
        del self._gpu.calls[calls:]  # its launches are not the host's


@contextmanager
def _capture(gpu, cuda_graph, pool, stream, capture_error_mode):
    assert isinstance(pool, tuple) and capture_error_mode in ("global", "thread_local", "relaxed")
    if stream is gpu.default_stream:
        gpu.fail("the default stream cannot be captured")
    gpu.synchronize()
    capture, gpu.captured = _Capture(), cuda_graph.blocks
    try:
        with gpu.on_stream(stream), kernel_launches(capture.on_launch), capture:
            yield
    finally:
        gpu.captured = None
    gpu.finished |= stream.clock  # a real capture runs nothing
    cuda_graph.graph = Graph(capture.calls, capture.allocated)
