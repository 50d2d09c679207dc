"""CUDA graphs: steps are padded to a few shapes, and each shape's pass is captured once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ROWS_PER_SEQUENCE = (1, 2, 4, 8, 16, 32, 64)
_PAGES = (64, 256, 1024, 4096, 16384, 65536)
_BRANCHES = (8, 64)
_MAX_BYTES = 256 << 20  # of the inputs and outputs that one KV cache's graphs hold

Outputs = tuple[Tensor, ...]
# Takes a function, and returns one that repeats its work in the same memory.
Recorder = Callable[[Callable[[], Outputs]], Callable[[], Outputs]]


class CudaRecorder:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # All graphs share their scratch memory, so outputs must be copied before the next replay.
        self._pool = torch.cuda.MemPool()
        # None is ever destroyed: that can free a cuBLAS workspace which the others still use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, work: Callable[[], Outputs]) -> Callable[[], Outputs]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiles kernels and opens connections, which a graph cannot
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        pool: Any = self._pool.id
        with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            outputs = work()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
