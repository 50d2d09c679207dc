"""The target's decoder, as the engine sees it, however many tensor parallel ranks hold it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.stack import EMBEDDINGS, DecoderStack
from tgi_eagle.layers.tensor_parallel import Driver
from tgi_eagle.layers.weights import Weights


class DecoderOutput(NamedTuple):
    hidden: Tensor  # [rows, hidden_size], before the final norm
    aux: Tensor  # [rows, aux layers * hidden_size]


class Decoder:
    def __init__(self, stack: DecoderStack, weights: Weights) -> None:
        spec, backend = stack.spec, stack.backend
        self.spec, self.backend, self.group = spec, backend, stack.group
        self.final_norm, self.slot_bytes = stack.final_norm, stack.slot_bytes
        self.layer_groups = stack.layer_groups
        self._stack = stack
        if (table := stack.tied_embeddings) is None:
            table = weights.get(EMBEDDINGS, spec.vocab_size, spec.hidden_size)
        self._embeddings = table.to(
            backend.device, backend.dtype if backend.dtype.itemsize == 2 else None
        )
        # Rounded as transformers rounds it.
        self._scale = float(torch.tensor(spec.embedding_scale or 1.0, dtype=backend.dtype))
        self._driver = Driver(self.group)

    def embed(self, tokens: Tensor, scaled: bool = True) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        embeddings = self.backend.embed(self._embeddings, tokens)
        if scaled and self._scale != 1:
            return self.backend.scale(embeddings, self._scale)
        return embeddings

    def create_kv_cache(self, slots: int, windowed: bool = False) -> KVCache:
        cache = self._stack.create_kv_cache(slots, windowed)
        cache_id = self._driver.register(cache)
        with self._driver.broadcast_call("create_kv_cache", (cache_id, slots, windowed)):
            return cache

    def __call__(
        self, embeddings: Tensor, step: Step, cache: KVCache, aux_layer_ids: Sequence[int] = ()
    ) -> DecoderOutput:
        """Runs one step. Aux layer id i means the residual stream that enters layer i."""
        edits = []
        if cache.has_edits:
            edits = [self.backend.upload(torch.from_numpy(each)) for each in cache.take_edits()]
        tensors = step.tensors
        plain_fields = {name: value for name, value in vars(step).items() if name not in tensors}
        values = (self._driver.cache_ids[cache], plain_fields, list(tensors), aux_layer_ids)
        with self._driver.broadcast_call("run", values, embeddings, *tensors.values(), *edits):
            if edits:
                cache.apply_edits(edits)
            return DecoderOutput(*self._stack.run(embeddings, step, cache, aux_layer_ids))

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden_size]` to float32 `[rows, vocab_size]`."""
        with self._driver.broadcast_call("logits", (), hidden):
            return self.capped(self._stack.logits(hidden).float())

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the model's soft cap, if it has one, in place."""
        if (cap := self.spec.logit_softcap) is not None:
            # PyTorch may round an element differently at another offset.
            for rows in logits if self.backend.batch_invariant else [logits]:
                rows.div_(cap).tanh_().mul_(cap)
        return logits

    def memory(self) -> tuple[int, int]:
        """The least free bytes of any rank, and the most scratch of any since the last call."""
        with self._driver.broadcast_call("memory"):
            return self._stack.memory()

    def ping(self) -> None:
        """Fails if a rank is gone."""
        with self._driver.broadcast_call("ping"):
            self._stack.ping()

    def shutdown(self) -> None:
        """Lets the other ranks end."""
        with self._driver.broadcast_call("shutdown"):
            pass
