"""Tensor parallelism: the first rank's driver, and the loop in which the other ranks follow it.

Only the first rank schedules, drafts and samples. It broadcasts each call that it makes on its
slice of the decoder, so the workers cannot disagree with it about a token or a tree. A step is one
call. Its tensors follow in one buffer, whose broadcast is a part of the step's CUDA graph.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.errors import RankLostError, one_line
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.layers.passes import PassInputs, run_pass
from tgi_eagle.layers.stack import DecoderStack

Call = Literal[
    "create_kv_cache",
    "run",
    "logits",
    "edit",
    "capture",
    "replay",
    "drop_graphs",
    "memory",
    "ping",
    "shutdown",
]
Layout = tuple[Sequence[int], str]  # a tensor's shape, and its type's name

_ALIGNMENT = 16  # bytes
_DTYPES = {
    str(dtype): dtype for dtype in (torch.int64, torch.float32, torch.float16, torch.bfloat16)
}


class _Command(NamedTuple):
    call: Call
    values: Sequence[Any]
    layouts: list[Layout]  # of the tensors that are broadcast next
    live_cache_ids: list[int]  # a worker frees its other KV caches


class Driver:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.cache_ids: WeakKeyDictionary[KVCache, int] = WeakKeyDictionary()
        self._new_ids = count()
        self._graph_id: int | None = None  # while one is being captured
        self._has_announced_graph = False
        group.all_gather_object(None)  # a barrier without a timeout, as workers may load slowly

    def register(self, cache: KVCache) -> int:
        """The id by which the workers will know their parts of this KV cache."""
        self.cache_ids[cache] = next(self._new_ids)
        return self.cache_ids[cache]

    @contextmanager
    def capturing(self) -> Iterator[int]:
        """The body makes one `run` call twice: to warm up, and under capture. So do the workers."""
        self._graph_id, self._has_announced_graph = next(self._new_ids), False
        try:
            yield self._graph_id
        finally:
            self._graph_id = None

    @contextmanager
    def broadcast_call(
        self, call: Call, values: tuple[Any, ...] = (), tensors: Sequence[Tensor] = ()
    ) -> Iterator[None]:
        """The workers make the call while the body makes it on this rank."""
        if self._group.size == 1:
            yield
            return
        layouts: list[Layout] = [(tensor.shape, str(tensor.dtype)) for tensor in tensors]
        if self._graph_id is None:
            self._announce(call, values, layouts)
        elif not self._has_announced_graph:
            self._announce("capture", (self._graph_id, *values), layouts)
            self._has_announced_graph = True
        try:
            if tensors:
                buffer, views = _buffer(layouts, tensors[0].device)
                for view, tensor in zip(views, tensors, strict=True):
                    view.copy_(tensor)
                self._group.broadcast(buffer)
            yield
        except RankLostError:
            raise
        except Exception as error:  # the workers now wait in a collective that we will not join
            raise RankLostError(f"the ranks are out of step: {one_line(error)}") from error

    def _announce(self, call: Call, values: tuple[Any, ...], layouts: list[Layout]) -> None:
        command = _Command(call, values, layouts, list(self.cache_ids.values()))
        self._group.broadcast_object(command, is_command=True)


def _buffer(layouts: Sequence[Layout], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Bytes, and a view of them in each layout."""
    spans, end = [], 0
    for shape, dtype in layouts:
        size = math.prod(shape) * _DTYPES[dtype].itemsize
        spans.append(slice(end, end + size))
        end += size + -size % _ALIGNMENT
    buffer = torch.empty(end, dtype=torch.uint8, device=device)
    return buffer, [
        buffer[span].view(_DTYPES[dtype]).view(tuple(shape))
        for span, (shape, dtype) in zip(spans, layouts, strict=True)
    ]


@dataclass
class _HeldCache:
    """A worker's part of a KV cache, and the graphs that hold its address."""

    cache: KVCache
    recorder: Any = None
    graphs: dict[int, Callable[[], None]] = field(default_factory=dict)

    def drop_graphs(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
        self.recorder, self.graphs = None, {}


class _Worker:
    def __init__(self, stack: DecoderStack) -> None:
        self._stack = stack
        self._held: dict[int, _HeldCache] = {}

    def obey(self, command: _Command) -> None:
        stack, held, receive = self._stack, self._held, partial(self._receive, command.layouts)
        for cache_id in held.keys() - command.live_cache_ids:
            held.pop(cache_id).drop_graphs()
        match command.call, command.values:
            case "replay", (cache_id, graph_id):
                held[cache_id].graphs[graph_id]()
            case "run", (cache_id, description):
                run_pass(stack, held[cache_id].cache, PassInputs.rebuild(description, receive()))
            case "capture", (graph_id, cache_id, description):
                self._capture(held[cache_id], graph_id, description, receive)
            case "drop_graphs", (cache_id,):
                held[cache_id].drop_graphs()
            case "create_kv_cache", (cache_id, slots, windowed):
                held[cache_id] = _HeldCache(stack.create_kv_cache(slots, windowed))
            case "edit", (cache_id,):
                held[cache_id].cache.apply_edits(receive())
            case "logits", ():
                stack.logits(*receive())
            case "memory", ():
                stack.memory()
            case "ping", ():
                stack.ping()
            case _:
                raise RankLostError(
                    f"the first rank made the unknown call {command.call!r}; "
                    "all ranks must run the same version"
                )

    def _capture(
        self, held: _HeldCache, graph_id: int, description: Any, receive: Callable[[], list[Tensor]]
    ) -> None:
        def work() -> None:
            run_pass(self._stack, held.cache, PassInputs.rebuild(description, receive()))

        backend: Any = self._stack.backend  # only the cuda backend is asked to capture
        held.recorder = held.recorder or backend.create_recorder()
        held.recorder.warm_up(work)
        held.graphs[graph_id] = held.recorder.capture(work)

    def _receive(self, layouts: list[Layout]) -> list[Tensor]:
        buffer, views = _buffer(layouts, self._stack.backend.device)
        self._stack.group.broadcast(buffer)
        return views


@torch.inference_mode()
def worker_loop(stack: DecoderStack) -> None:
    """What every rank but the first does, until it is shut down."""
    worker = _Worker(stack)
    stack.group.all_gather_object(None)
    while True:
        received: Any = stack.group.broadcast_object(None, is_command=True)
        if (command := _Command(*received)).call == "shutdown":
            return
        with stack.backend.stepping():
            worker.obey(command)
