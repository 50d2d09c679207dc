"""DSpark: DFlash with a Markov head, which adds to each guess what the token before it implies."""

from collections.abc import Mapping
from functools import cache
from typing import Literal, Self, cast

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.drafts.config import Shapes, linear_shapes
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind, Prediction, Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dflash.drafter import DFlashDrafter
from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
from tgi_eagle.drafts.kinds.network_drafter import Guess
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import SequenceData
from tgi_eagle.speculate.tree_search import Paths

MARKOV_TABLE = "markov_head.markov_w1.weight"
MARKOV_OUTPUT = "markov_head.markov_w2"
CONFIDENCE = "confidence_head.proj"


class DSparkConfig(DFlashConfig):
    kind: Literal["dspark"]
    sample_from_anchor: bool = True
    markov_rank: int = Field(ge=0, le=2**16)  # 0: it has no Markov head
    # What the confidence head reads, if there is one. It is trained for other servers' sake: here,
    # the planner calibrates the probabilities of whole paths.
    confidence_inputs: Literal["state", "state_and_markov"] | None = None

    @model_validator(mode="after")
    def _check_confidence(self) -> Self:
        if self.confidence_inputs == "state_and_markov" and not self.markov_rank:
            raise ValueError("confidence_inputs names a Markov head, but markov_rank is 0")
        return self

    @property
    def confidence_width(self) -> int:
        reads_markov = self.confidence_inputs == "state_and_markov"
        return self.hidden_size + reads_markov * self.markov_rank

    def tensor_shapes(self) -> Shapes:
        shapes = super().tensor_shapes()
        if self.markov_rank:
            shapes[MARKOV_TABLE] = (self.vocab_size, self.markov_rank)
            shapes |= linear_shapes(MARKOV_OUTPUT, self.draft_vocab_size, self.markov_rank, False)
        if self.confidence_inputs:
            shapes |= linear_shapes(CONFIDENCE, 1, self.confidence_width, bias=True)
        return shapes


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


def _predict(draft: Draft, target: Target, batch: TrainingBatch) -> Predictions:
    config, tensors = cast(DSparkConfig, draft.config), draft.tensors
    network = DFlashNetwork(config, tensors, target.decoder, batch.backend)
    markov = MarkovHead(tensors, batch.backend) if config.markov_rank else None

    def head(rows: Tensor) -> Tensor:
        normed, previous = rows.split([config.hidden_size, config.markov_rank], dim=1)
        logits = network.logits(normed)
        return logits if markov is None else logits + markov.bias(previous)

    states = batch.run_blocks(network)
    if markov is not None:
        # In one lookup, since each has a gradient of the whole table's size.
        tokens = torch.stack([batch.tokens(depth) for depth in range(len(states))])
        previous = markov.embed(tokens.flatten()).unflatten(0, tokens.shape)
        states = torch.cat([states, previous], dim=2)
    for depth, rows in enumerate(states):
        confidence = None
        if config.confidence_inputs:
            projection = DraftLoader(tensors, batch.backend).linear(CONFIDENCE)
            confidence = projection(rows[:, : config.confidence_width].detach())[:, 0]
        yield Prediction(depth, rows, head, confidence)


KIND = DraftKind(DSparkConfig, DSparkDrafter, _predict, has_anchors=True)
