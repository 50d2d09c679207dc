"""What the router is asked to generate, and what it streams back."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, eq=False)
class ImageUrl:
    """An image that has yet to be decoded or fetched."""

    url: str


Part = str | bytes | ImageUrl  # text, or an image


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: Sequence[Part]
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


class Grammar(NamedTuple):
    notation: Literal["json", "regex", "lark"]
    source: str


@dataclass(frozen=True)
class Job:
    """Give `prompt` as it should be tokenized, or `messages` for the model's chat template."""

    prompt: Sequence[Part] = ()
    messages: Sequence[ChatMessage] = ()
    tools: Sequence[Any] = ()  # for the chat template
    choices: int = 1  # answers to make, each with a seed of its own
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
    watermark: bool = False
    grammar: Grammar | None = None
    top_n_tokens: int = 0
    prompt_logprobs: bool = False
    adapter: str | None = None
    speculate: int | None = None  # None: the shard's setting
    received: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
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


class Timings(NamedTuple):
    """The seconds of a request's three phases."""

    validation: float
    queue: float
    inference: float


@dataclass(frozen=True)
class Ending:
    text: str  # the whole answer, with its stop sequence and without special tokens
    unsent: str  # the end of `text` that no token carried: a character that was broken off
    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int | None  # None unless it sampled
    speculation: Speculation
    timings: Timings


class Update(NamedTuple):
    """The tokens of one or a few steps, for one choice."""

    choice: int  # counted through all the jobs of a request
    tokens: Sequence[Token]
    prompt: Sequence[Token] = ()  # with the first tokens, if `prompt_logprobs` was set
    ending: Ending | None = None


class Answer(NamedTuple):
    """All of a choice's updates."""

    tokens: Sequence[Token]
    prompt: Sequence[Token]
    ending: Ending

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob or 0.0 for token in self.tokens) / len(self.tokens)
