"""A language model's decoder as a draft: from a step to the likeliest tokens after its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.speculate.drafter import Noise
from tgi_eagle.speculate.tree_search import Children


class Query(NamedTuple):
    """A row whose next token is to be guessed."""

    row: int
    noise: Noise | None
    position: int  # the logical one of that token, which keys the noise


@dataclass(frozen=True)
class Network:
    stack: DecoderStack
    embed: Callable[[Tensor], Tensor]
    capped: Callable[[Tensor], Tensor]  # the soft cap of its logits
    vocab_size: int  # of the tokens that it may propose

    def logits(self, step: Step, cache: KVCache, rows: Tensor | None = None) -> Tensor:
        """Float32 `[rows, vocab_size]`, for some rows or else for all."""
        hidden, _ = self.stack.run(self.embed(step.tokens), step, cache, ())
        if rows is not None:
            hidden = self.stack.backend.take(hidden, rows)
        return self.capped(self.stack.logits(hidden).float())[:, : self.vocab_size]


class Passes:
    """Runs the network on one KV cache, and ranks its logits on the host."""

    def __init__(self, network: Network, cache: KVCache, children: int, sharpness: float) -> None:
        self._network, self._cache = network, cache
        self._children, self._sharpness = children, sharpness
        self._backend = network.stack.backend

    def run(self, step: Step, queries: Sequence[Query]) -> list[Children]:
        """`step` is on the host. A query whose logits are not finite gets no children."""
        rows = None
        if len(queries) < len(step.tokens):
            rows = self._backend.indices([query.row for query in queries])
        if self._backend.is_async:
            step = step.uploaded(self._backend.upload)
        logits = self._network.logits(step, self._cache, rows).cpu()
        return [self._ranked(scores, query) for scores, query in zip(logits, queries, strict=True)]

    def _ranked(self, scores: Tensor, query: Query) -> Children:
        logits_ops = self._backend.logits_ops
        if noise := query.noise:
            scores = logits_ops.add_gumbel_noise(
                scores, noise.temperature, noise.seed, query.position, None
            )
        return logits_ops.top_k_logprobs(scores, self._children, 1 / self._sharpness)
