"""CUDA graph capture: a set of graphs that share their scratch memory, and end together."""

import gc
from collections.abc import Callable
from typing import Protocol, TypeVar
from weakref import WeakSet

import torch

from tgi_eagle.backends.cuda.streams import STEP_PRIORITY

Result = TypeVar("Result")
Replay = Callable[[], None]


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], Result]) -> Result:
        """Runs it, which compiles kernels and opens connections, as a capture cannot."""

    def capture(self, work: Callable[[], object]) -> Replay:
        """Another graph's replay may overwrite any tensor that `work` has allocated."""

    def close(self) -> None:
        """Destroys all its graphs. One alone would free the cuBLAS workspace of the others."""


_open_recorders: WeakSet["CudaRecorder"] = WeakSet()


class CudaRecorder:
    def __init__(self) -> None:
        gc.collect()  # streams are reused, and a dead graph must not take our workspace with it
        self._stream = torch.cuda.Stream(priority=STEP_PRIORITY)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        _open_recorders.add(self)

    def warm_up(self, work: Callable[[], Result]) -> Result:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        return result

    def capture(self, work: Callable[[], object]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # destroying another graph would break this capture
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                work()
        finally:
            gc.enable()
        self._graphs.append(graph)
        return graph.replay

    def close(self) -> None:
        torch.cuda.synchronize(self._stream.device)
        while self._graphs:
            self._graphs.pop().reset()


def close_recorders() -> None:
    """NCCL cannot shut down while a graph holds one of its collectives."""
    for recorder in list(_open_recorders):
        recorder.close()
