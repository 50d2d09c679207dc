"""CUDA graphs: steps are padded to a few shapes, and each shape's pass is captured once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Pass
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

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


class Graphs:
    def __init__(self, batch_sizes: Sequence[int], record: Recorder) -> None:
        self._batch_sizes = sorted(batch_sizes)
        self._record = record

    def run(self, work: Pass, step: Step, cache: KVCache, inputs: Sequence[Tensor]) -> Outputs:
        """Each input is `[rows, ...]` or `[sequences, ...]`. Outputs are as long as the last."""
        rows, (sequences, pages) = len(step.tokens), step.page_table.shape
        batch = _bucket(sequences, self._batch_sizes)
        per_sequence = batch and _bucket(-(-rows // batch), _ROWS_PER_SEQUENCE)
        width, branch = _bucket(pages, _PAGES), _bucket(step.branch_slots.shape[1], _BRANCHES)
        if not (per_sequence and width and branch):
            return work(step, cache, *inputs)

        padded = _pad_step(step, batch, batch * per_sequence, width, branch, cache.spare_slot)
        given = [
            *padded.tensors.values(),
            *(_pad(t, batch * per_sequence if len(t) == rows else batch) for t in inputs),
        ]
        key = (work, *(tensor.shape for tensor in given))
        if cache.graphs.get(key) is None:
            # Only a shape that comes again is recorded, and only while there is room.
            if key not in cache.graphs or cache.graph_bytes > _MAX_BYTES:
                cache.graphs[key] = None
                return work(step, cache, *inputs)
            static = [tensor.clone() for tensor in given]
            named: dict[str, Any] = dict(zip(padded.tensors, static, strict=False))
            static_step = replace(padded, **named)
            static_inputs = static[len(padded.tensors) :]
            replay = self._record(lambda: work(static_step, cache, *static_inputs))
            cache.graphs[key] = (static, replay)
            cache.graph_bytes += sum(tensor.nbytes for tensor in (*static, *replay()))
        static, replay = cache.graphs[key]
        for destination, source in zip(static, given, strict=True):
            destination.copy_(source)
        return tuple(output[: len(inputs[-1])].clone() for output in replay())


def _bucket(size: int, buckets: Sequence[int]) -> int:
    """Zero if none is large enough."""
    return next((bucket for bucket in buckets if bucket >= size), 0)


def _pad(tensor: Tensor, length: int, width: int | None = None, value: int = 0) -> Tensor:
    across = [0, 0] * (tensor.ndim - 1) if width is None else [0, width - tensor.shape[1]]
    return functional.pad(tensor, [*across, 0, length - len(tensor)], value=value)


def _pad_step(step: Step, batch: int, rows: int, pages: int, branch: int, spare_slot: int) -> Step:
    """The added rows see no key, belong to a sequence of their own, and write to the spare slot."""
    return replace(
        step,
        tokens=_pad(step.tokens, rows),
        rotary_positions=_pad(step.rotary_positions, 3, rows),
        logical_positions=_pad(step.logical_positions, rows, value=-1),
        slots=_pad(step.slots, rows, value=spare_slot),
        owners=_pad(step.owners, rows, value=batch),
        prefix_ends=_pad(step.prefix_ends, rows),
        branch_slots=_pad(step.branch_slots, rows, branch),
        page_table=_pad(step.page_table, batch + 1, pages),
        adapters=_pad(step.adapters, batch + 1),
        chains=(),
    )
