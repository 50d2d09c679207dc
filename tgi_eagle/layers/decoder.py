"""The target's decoder stack and output head."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend, Projection
from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.layers.block import Block, load_norm
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights

EMBEDDINGS = "model.embed_tokens.weight"


def head_name(spec: DecoderSpec, weights: Weights) -> str:
    """As in transformers, a stored head outranks the config's claim that it is tied."""
    return EMBEDDINGS if spec.tied_head and "lm_head.weight" not in weights else "lm_head.weight"


class DecoderOutput(NamedTuple):
    hidden: Tensor  # [rows, hidden_size], before the final norm
    aux: Tensor  # [rows, boundaries * hidden_size]


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        self._embeddings = weights.get(EMBEDDINGS, spec.vocab_size, spec.hidden_size)
        self._blocks = [Block(spec, index, weights, backend) for index in range(len(spec.layers))]
        self._rotaries = {block.rotary for block in self._blocks}

    def embed(self, tokens: Tensor, scaled: bool = True) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        embeddings = self._embeddings.index_select(0, tokens).float()
        scale = self.spec.embedding_scale
        return embeddings * scale if scale and scaled else embeddings

    def __call__(
        self, embeddings: Tensor, step: Step, cache: KVCache, boundaries: Sequence[int] = ()
    ) -> DecoderOutput:
        """Runs one step. Boundary b is the residual stream that enters layer b."""
        attention = self.backend.attention(step, cache)
        rotations = {rotary: rotary(step.rotary_positions) for rotary in self._rotaries}
        hidden = embeddings
        tapped = {0: hidden}
        for boundary, block in enumerate(self._blocks, 1):
            hidden = block(hidden, attention, rotations[block.rotary])
            if boundary in boundaries:
                tapped[boundary] = hidden
        aux = torch.cat([tapped[b] for b in boundaries], dim=1) if boundaries else hidden[:, :0]
        return DecoderOutput(hidden, aux)


class OutputHead:
    """The final norm and the projection to the vocabulary."""

    def __init__(self, spec: DecoderSpec, weights: Weights, backend: Backend) -> None:
        self.norm = load_norm(weights, "model.norm", spec.hidden_size, spec)
        self._spec = spec
        weight = weights.get(head_name(spec, weights), spec.vocab_size, spec.hidden_size)
        self._project = backend.linear(Projection(weight))

    def __call__(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden_size]` to logits `[rows, vocab_size]`."""
        return self.capped(self._project(hidden, self.norm))

    def capped(self, logits: Tensor) -> Tensor:
        """Applies the model's soft cap, if it has one, in place."""
        if (cap := self._spec.logit_softcap) is not None:
            for row in logits:  # PyTorch may round an element differently at another offset
                row.div_(cap).tanh_().mul_(cap)
        return logits
