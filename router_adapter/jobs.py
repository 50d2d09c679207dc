"""What the router is asked to generate, and what it streams back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Part = str | bytes  # text, or an image file's content
FinishReason = Literal["length", "eos_token", "stop_sequence"]


class ChatMessage(NamedTuple):
    role: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Job:
    """Give `prompt` as it should be tokenized, or `messages` for the model's chat template."""

    prompt: Sequence[Part] = ()
    messages: Sequence[ChatMessage] = ()
    max_new_tokens: int | None = None  # None: as many as fit
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    truncate: int | None = None
    do_sample: bool = False
    seed: int | None = None  # None: a random one
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0  # TGI's
    answer_count_penalty: float = 0.0  # OpenAI's frequency penalty
    answer_presence_penalty: float = 0.0
    top_n_tokens: int = 0
    speculate: int | None = None  # None: the shard's setting


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float
    special: bool
    drafted: bool = False  # an accepted draft token, which cost no pass of the target
    top: Sequence["Token"] = ()


@dataclass(frozen=True)
class Speculation:
    steps: int
    drafted: int
    accepted: int

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / self.steps if self.steps else 1.0


@dataclass(frozen=True)
class Ending:
    text: str  # the whole answer, with its stop sequence and without special tokens
    unsent: str  # the end of `text` that no token carried: a character that was broken off
    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int | None  # None unless it sampled
    speculation: Speculation


class Update(NamedTuple):
    """One step's tokens."""

    tokens: list[Token]
    ending: Ending | None
