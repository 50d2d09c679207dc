"""What the Python API returns."""

from dataclasses import dataclass, field

from torch import Tensor

from tgi_eagle.core.errors import one_line
from tgi_eagle.engine.request import Completion, Token


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str  # length, eos_token or stop_sequence; in a batch, also error
    tokens_per_step: float
    error: str | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # one a token, if asked for
    prompt_logprobs: list[float] = field(default_factory=list)  # from its second token, likewise


@dataclass(frozen=True)
class Piece:
    """What one step adds to a streamed answer."""

    text: str
    tokens: list[int]
    answer: Answer | None = None  # the whole of it, with the last piece

    @property
    def finish_reason(self) -> str | None:
        return self.answer.finish_reason if self.answer else None


@dataclass(frozen=True)
class Capture:
    tokens: Tensor  # [rows]
    positions: Tensor  # [3, rows], rotary: time, height and width
    boundaries: tuple[int, ...]  # boundary b is the residual stream that enters layer b
    aux: Tensor  # [rows, aux layers, hidden_size]
    logits: Tensor  # [rows, vocab_size], for the token after each row


def answer_of(completion: Completion, scored_prompt: list[Token]) -> Answer:
    tokens, stats = completion.tokens, completion.stats
    return Answer(
        text=completion.text,
        tokens=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        finish_reason=completion.finish_reason.value,
        tokens_per_step=1 + stats.accepted / max(1, stats.steps),
        error=completion.error,
        top_logprobs=[{top.id: top.logprob for top in token.top} for token in tokens if token.top],
        prompt_logprobs=[token.logprob for token in scored_prompt[1:]],
    )


def failed_answer(error: Exception) -> Answer:
    return Answer("", [], [], finish_reason="error", tokens_per_step=1.0, error=one_line(error))
