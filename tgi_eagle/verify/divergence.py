"""How far our log-probabilities are from transformers', along our own answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tgi_eagle.engine.request import Token

TOP_TOKENS = 5


@dataclass
class Divergence:
    tokens: int = 0
    agreeing: int = 0  # the tokens that are transformers' first choice too
    logprobs: int = 0
    squared_error: float = 0.0

    def add(self, answer: Sequence[Token], expected: Tensor) -> None:
        """`expected` is `[tokens, vocab_size]`, and each token has its `TOP_TOKENS`."""
        for token, logprobs in zip(answer, expected, strict=True):
            self.tokens += 1
            self.agreeing += bool(logprobs[token.id] == logprobs.max())
            for each in token.top[:TOP_TOKENS]:
                self.logprobs += 1
                self.squared_error += (each.logprob - float(logprobs[each.id])) ** 2

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.squared_error / self.logprobs)

    def __str__(self) -> str:
        return (
            f"rms error {self.rms_error:.2g} in the {TOP_TOKENS} likeliest log-probabilities; "
            f"the same first choice at {self.agreeing} of {self.tokens} tokens"
        )
