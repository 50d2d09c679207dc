"""Serves a DSpark draft."""

from collections.abc import Mapping
from functools import cache

from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dflash.drafter import DFlashDrafter
from tgi_eagle.drafts.kinds.dspark.config import (
    MARKOV_OUTPUT,
    MARKOV_TABLE,
)
from tgi_eagle.drafts.kinds.network_drafter import Guess
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import SequenceData
from tgi_eagle.speculate.tree_search import Paths


class MarkovHead:
    def __init__(
        self, tensors: Mapping[str, Tensor], backend: Backend, quantize: bool = False
    ) -> None:
        self._backend = backend
        self._table = tensors[MARKOV_TABLE].to(backend.device)
        self._output = DraftLoader(tensors, backend, quantize=quantize).linear(MARKOV_OUTPUT)

    def embed(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, markov_rank]`."""
        return self._backend.embed(self._table, tokens)

    def bias(self, embeddings: Tensor) -> Tensor:
        """`[rows, draft vocab]`, to add to the logits of the tokens that follow those."""
        return self._output(embeddings)


class DSparkDrafter(DFlashDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        super().__init__(draft, target, paths, quantize)
        has_head = MARKOV_TABLE in draft.tensors
        self._markov = MarkovHead(draft.tensors, self._backend, quantize) if has_head else None

    def _guess(self, sequence: SequenceData, logits: Tensor) -> Guess:
        if (markov := self._markov) is None:
            return super()._guess(sequence, logits)

        @cache
        def after(depth: int, token: int) -> Tensor:
            bias = markov.bias(markov.embed(self._backend.indices([token])))
            return logits[depth] + bias[0].cpu()

        return lambda path: after(len(path), path[-1] if path else sequence.tokens[-1])
