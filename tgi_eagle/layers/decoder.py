"""The target's decoder, as the engine sees it, however many tensor parallel ranks hold it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.passes import PassInputs, run_pass
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.layers.tensor_parallel import Driver
from tgi_eagle.layers.vocabulary import load_embeddings
from tgi_eagle.layers.weights import Weights

Edits = list[NDArray[np.int64]]  # of a KV cache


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
        self._lookup = load_embeddings(spec, weights, backend, stack.head)
        # Of this rank's matrices and embeddings, or 0 if the backend does not count them.
        self.weight_bytes = stack.packed_bytes and stack.packed_bytes + self._lookup.table_bytes
        # Rounded as transformers rounds it.
        self._scale = float(torch.tensor(spec.embedding_scale or 1.0, dtype=backend.dtype))
        self._driver = Driver(self.group)
        self._unapplied: WeakKeyDictionary[KVCache, list[Edits]] = WeakKeyDictionary()

    @property
    def stack(self) -> DecoderStack:
        """This rank's layers. A call on them does not reach the other ranks."""
        return self._stack

    def embed(self, tokens: Tensor, scaled: bool = True) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        embeddings = self._lookup(tokens)
        if scaled and self._scale != 1:
            return self.backend.scale(embeddings, self._scale)
        return embeddings

    def widen_for_images(self, embeddings: Tensor) -> Tensor:
        """To the width of an image's features, `[rows, (1 + deepstack_layers) * hidden_size]`."""
        if not self.spec.deepstack_layers:
            return embeddings
        # Text keeps the filling, and adding -0.0 changes no bit, not even of a zero.
        columns = self.spec.deepstack_layers * self.spec.hidden_size
        return functional.pad(embeddings, (0, columns), value=-0.0)

    def create_kv_cache(self, slots: int, windowed: bool = False) -> KVCache:
        cache = self._stack.create_kv_cache(slots, windowed)
        cache_id = self._driver.register(cache)
        with self._driver.broadcast_call("create_kv_cache", (cache_id, slots, windowed)):
            return cache

    def __call__(
        self, embeddings: Tensor, step: Step, cache: KVCache, aux_layer_ids: Sequence[int] = ()
    ) -> DecoderOutput:
        """Runs one step. Aux layer id i means the residual stream that enters layer i."""
        given = PassInputs(embeddings, step, self._edits_for_pass(cache), aux_layer_ids)
        hidden, aux, _ = self._run(given, cache)
        return DecoderOutput(hidden, aux)

    def verify(
        self,
        embeddings: Tensor,
        step: Step,
        cache: KVCache,
        aux_layer_ids: Sequence[int],
        logit_rows: Tensor | None,
        edits: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same, and the logits of some rows or else of all. A graph brings its own `edits`."""
        if edits is None:
            edits = self._edits_for_pass(cache)
        given = PassInputs(embeddings, step, edits, aux_layer_ids, True, logit_rows)
        hidden, aux, logits = self._run(given, cache)
        assert logits is not None
        return hidden, aux, self.capped(logits.float())

    def _run(self, given: PassInputs, cache: KVCache) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.group.size == 1:
            return run_pass(self._stack, cache, given)
        description, tensors = given.flatten()
        with self._driver.broadcast_call(
            "run", (self._driver.cache_ids[cache], description), tensors
        ):
            return run_pass(self._stack, cache, given)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden_size]` to float32 `[rows, vocab_size]`."""
        with self._driver.broadcast_call("logits", (), [hidden]):
            return self.capped(self._stack.logits(hidden).float())

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the model's soft cap, if it has one, in place."""
        if (cap := self.spec.logit_softcap) is not None:
            # PyTorch may round an element differently at another offset.
            for rows in logits if self.backend.batch_invariant else [logits]:
                rows.div_(cap).tanh_().mul_(cap)
        return logits

    def take_edits(self, cache: KVCache, step_rows: int) -> Edits:
        """Padded for a graph. If they are too many for it, they are applied now."""
        if self._unapplied.get(cache) or not cache.edits_fit(step_rows):
            self.apply_edits(cache)
        return cache.take_edits(step_rows)

    def _edits_for_pass(self, cache: KVCache) -> list[Tensor]:
        """Other ranks get them with the pass. A single rank applies them now."""
        if self.group.size == 1:
            self.apply_edits(cache)
        return self._uploaded(cache.take_edits()) if cache.has_edits else []

    def apply_edits(self, cache: KVCache) -> None:
        """They are kept until they are done, since a step that runs out of memory is retried."""
        unapplied = self._unapplied.setdefault(cache, [])
        if cache.has_edits:
            unapplied.append(cache.take_edits())
        while unapplied:
            edits = self._uploaded(unapplied[0])
            with self._driver.broadcast_call("edit", (self._driver.cache_ids[cache],), edits):
                cache.apply_edits(edits)
            del unapplied[0]

    def _uploaded(self, edits: Edits) -> list[Tensor]:
        return [self.backend.upload(torch.from_numpy(array)) for array in edits]

    def capturing(self) -> AbstractContextManager[int]:
        """Held while `verify` is captured, so that other ranks capture it too, under this id."""
        return self._driver.capturing()

    def replaying(self, cache: KVCache, graph_id: int) -> AbstractContextManager[None]:
        return self._driver.broadcast_call("replay", (self._driver.cache_ids[cache], graph_id))

    def drop_graphs(self, cache: KVCache) -> None:
        with self._driver.broadcast_call("drop_graphs", (self._driver.cache_ids[cache],)):
            pass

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
