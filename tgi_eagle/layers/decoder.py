"""The target's decoder, as the engine sees it, however many ranks hold it.

Only the first rank schedules, drafts and samples. It tells the others each call to make on their
slices, so they cannot disagree with it about a token or a tree.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_eagle.core.errors import RankLostError, one_line
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.stack import EMBEDDINGS, DecoderStack
from tgi_eagle.layers.weights import Weights


class DecoderOutput(NamedTuple):
    hidden: Tensor  # [rows, hidden_size], before the final norm
    aux: Tensor  # [rows, aux layers * hidden_size]


class Decoder:
    def __init__(self, stack: DecoderStack, weights: Weights) -> None:
        spec, backend = stack.spec, stack.backend
        self.spec, self.backend, self.group = spec, backend, stack.group
        self.final_norm, self.slot_bytes = stack.final_norm, stack.slot_bytes
        self._stack = stack
        table = weights.get(EMBEDDINGS, spec.vocab_size, spec.hidden_size)
        self._embeddings = table.to(
            backend.device, backend.dtype if backend.dtype.itemsize == 2 else None
        )
        # Rounded as transformers rounds it.
        self._scale = float(torch.tensor(spec.embedding_scale or 1.0, dtype=backend.dtype))
        self._cache_ids: weakref.WeakKeyDictionary[KVCache, int] = weakref.WeakKeyDictionary()
        self._new_ids = count()
        self.group.all_gather_object(None)  # however long the others take to load

    def embed(self, tokens: Tensor, scaled: bool = True) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        embeddings = self.backend.take(self._embeddings, tokens)
        return embeddings * self._scale if scaled and self._scale != 1 else embeddings

    def create_kv_cache(self, slots: int) -> KVCache:
        cache = self._stack.create_kv_cache(slots)
        self._cache_ids[cache] = cache_id = next(self._new_ids)
        with self._broadcast_call("create_kv_cache", (cache_id, slots)):
            return cache

    def __call__(
        self, embeddings: Tensor, step: Step, cache: KVCache, aux_layer_ids: Sequence[int] = ()
    ) -> DecoderOutput:
        """Runs one step. Boundary b is the residual stream that enters layer b."""
        if self.group.size == 1:
            return DecoderOutput(*self._stack.run(embeddings, step, cache, aux_layer_ids))
        tensors = step.tensors
        outline = {name: value for name, value in vars(step).items() if name not in tensors}
        values = (self._cache_ids[cache], outline, list(tensors), aux_layer_ids)
        with self._broadcast_call("run", values, embeddings, *tensors.values()):
            return DecoderOutput(*self._stack.run(embeddings, step, cache, aux_layer_ids))

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden_size]` to float32 `[rows, vocab_size]`."""
        with self._broadcast_call("logits", (), hidden):
            return self.capped(self._stack.logits(hidden).float())

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the model's soft cap, if it has one, in place."""
        if (cap := self.spec.logit_softcap) is not None:
            # PyTorch may round an element differently at another offset.
            for rows in logits if self.backend.batch_invariant else [logits]:
                rows.div_(cap).tanh_().mul_(cap)
        return logits

    def move(self, cache: KVCache, sources: list[int], destinations: list[int]) -> None:
        if sources:
            with self._broadcast_call("move", (self._cache_ids[cache], sources, destinations)):
                cache.move(self.backend.indices(sources), self.backend.indices(destinations))

    def memory(self) -> tuple[int, int]:
        """The least free bytes of any rank, and the most scratch of any since the last call."""
        with self._broadcast_call("memory", ()):
            free, scratch = zip(*_memory(self._stack), strict=True)
            return min(free), max(scratch)

    def ping(self) -> None:
        """Fails if a rank is gone."""
        with self._broadcast_call("ping", ()):
            _ping(self._stack)

    def shutdown(self) -> None:
        """Lets the other ranks end."""
        with self._broadcast_call("shutdown", ()):
            pass

    @contextmanager
    def _broadcast_call(
        self, call: str, values: tuple[Any, ...], *tensors: Tensor
    ) -> Iterator[None]:
        if self.group.size == 1:
            yield
            return
        layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self.group.broadcast_object(
            (call, values, layouts, list(self._cache_ids.values())), is_command=True
        )
        try:
            for tensor in tensors:
                if tensor.numel():
                    self.group.broadcast(tensor.contiguous())
            yield
        except RankLostError:
            raise
        except Exception as error:  # the others are waiting for a sum that will never come
            raise RankLostError(f"the ranks are out of step: {one_line(error)}") from error


@torch.inference_mode()
def worker_loop(stack: DecoderStack) -> None:
    """What every rank but the first does, until it is dismissed."""
    backend, group = stack.backend, stack.group
    caches: dict[int, KVCache] = {}
    group.all_gather_object(None)
    while True:
        command: Any = group.broadcast_object(None, is_command=True)
        call, values, layouts, live_ids = command
        caches = {cache_id: cache for cache_id, cache in caches.items() if cache_id in live_ids}
        tensors = [
            torch.empty(shape, dtype=dtype, device=backend.device) for shape, dtype in layouts
        ]
        for tensor in tensors:
            if tensor.numel():
                group.broadcast(tensor)
        if call == "shutdown":
            return
        with backend.stepping():
            _dispatch(stack, caches, call, values, tensors)


def _dispatch(
    stack: DecoderStack, caches: dict[int, KVCache], call: str, values: Any, tensors: list[Tensor]
) -> None:
    match call, values:
        case "create_kv_cache", (cache_id, slots):
            caches[cache_id] = stack.create_kv_cache(slots)
        case "run", (cache_id, outline, names, aux_layer_ids):
            step = Step(**outline | dict(zip(names, tensors[1:], strict=True)))
            stack.run(tensors[0], step, caches[cache_id], aux_layer_ids)
        case "logits", _:
            stack.logits(tensors[0])
        case "move", (cache_id, sources, destinations):
            caches[cache_id].move(*map(stack.backend.indices, (sources, destinations)))
        case "memory", _:
            _memory(stack)
        case _:
            _ping(stack)


def _memory(stack: DecoderStack) -> list[tuple[int, int]]:
    scratch = stack.backend.peak_scratch()
    return stack.group.all_gather_object((stack.backend.free_memory(), scratch))


def _ping(stack: DecoderStack) -> None:
    stack.group.all_reduce(torch.zeros(1, device=stack.backend.device))
    stack.backend.wait()
