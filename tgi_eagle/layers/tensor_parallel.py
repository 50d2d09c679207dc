"""Tensor parallelism: the first rank's driver, and the loop in which the other ranks follow it.

Only the first rank schedules, drafts and samples. It broadcasts each call that it makes on its
slice of the decoder, so the workers cannot disagree with it about a token or a tree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.core.errors import RankLostError, one_line
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.stack import DecoderStack

Call = Literal["create_kv_cache", "run", "logits", "memory", "ping", "shutdown"]


class _Command(NamedTuple):
    call: Call
    values: tuple[Any, ...]
    layouts: list[tuple[torch.Size, torch.dtype]]  # of the tensors that are broadcast next
    live_cache_ids: list[int]  # a worker frees its other KV caches


class Driver:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.cache_ids: WeakKeyDictionary[KVCache, int] = WeakKeyDictionary()
        self._new_ids = count()
        group.all_gather_object(None)  # a barrier without a timeout, as workers may load slowly

    def register(self, cache: KVCache) -> int:
        """The id by which the workers will know their parts of this KV cache."""
        self.cache_ids[cache] = next(self._new_ids)
        return self.cache_ids[cache]

    @contextmanager
    def broadcast_call(
        self, call: Call, values: tuple[Any, ...] = (), *tensors: Tensor
    ) -> Iterator[None]:
        """The workers make the call while the body makes it on this rank."""
        if self._group.size == 1:
            yield
            return
        layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        command = _Command(call, values, layouts, list(self.cache_ids.values()))
        self._group.broadcast_object(command, is_command=True)
        try:
            for tensor in tensors:
                if tensor.numel():
                    self._group.broadcast(tensor.contiguous())
            yield
        except RankLostError:
            raise
        except Exception as error:  # the workers now wait in a collective that we will not join
            raise RankLostError(f"the ranks are out of step: {one_line(error)}") from error


@torch.inference_mode()
def worker_loop(stack: DecoderStack) -> None:
    """What every rank but the first does, until it is shut down."""
    backend, group = stack.backend, stack.group
    caches: dict[int, KVCache] = {}
    group.all_gather_object(None)
    while True:
        command: Any = group.broadcast_object(None, is_command=True)
        caches = {key: cache for key, cache in caches.items() if key in command.live_cache_ids}
        tensors = [
            torch.empty(shape, dtype=dtype, device=backend.device)
            for shape, dtype in command.layouts
        ]
        for tensor in tensors:
            if tensor.numel():
                group.broadcast(tensor)
        if command.call == "shutdown":
            return
        with backend.stepping():
            _dispatch(stack, caches, command, tensors)


def _dispatch(
    stack: DecoderStack, caches: dict[int, KVCache], command: _Command, tensors: list[Tensor]
) -> None:
    match command.call, command.values:
        case "create_kv_cache", (cache_id, slots, windowed):
            caches[cache_id] = stack.create_kv_cache(slots, windowed)
        case "run", (cache_id, plain_fields, tensor_names, aux_layer_ids):
            embeddings, *step_tensors = tensors
            fields = plain_fields | dict(zip(tensor_names, step_tensors, strict=False))
            if edits := step_tensors[len(tensor_names) :]:
                caches[cache_id].apply_edits(edits)
            stack.run(embeddings, Step(**fields), caches[cache_id], aux_layer_ids)
        case "logits", ():
            stack.logits(tensors[0])
        case "memory", ():
            stack.memory()
        case "ping", ():
            stack.ping()
        case _:
            raise RankLostError(
                f"the first rank made the unknown call {command.call!r}; "
                "all ranks must run the same version"
            )
