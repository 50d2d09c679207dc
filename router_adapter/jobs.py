"""What the router is asked to generate, and what it streams back."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

ChatEnding = Literal["new_turn", "open", "closed"]  # what follows the last message
FinishReason = Literal["length", "eos_token", "stop_sequence"]

_FRAME_LIST = "data:video/jpeg;"


@dataclass(frozen=True, eq=False)
class ImageUrl:
    """An image that has yet to be decoded or fetched."""

    url: str


@dataclass(frozen=True, eq=False)
class VideoUrl:
    """A video that has yet to be decoded from base64 or fetched. None leaves it to the shard."""

    url: str
    fps: float | None = None
    max_frames: int | None = None

    @property
    def lists_frames(self) -> bool:
        """vLLM's form: a data URI of pictures with commas between them."""
        return self.url[: len(_FRAME_LIST)].lower() == _FRAME_LIST


@dataclass(frozen=True)
class VideoFile:
    content: bytes | tuple[bytes, ...] = field(repr=False)  # or the files of its frames
    fps: float | None = None
    max_frames: int | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else sum(map(len, self.content))


ContentPart = str | bytes | ImageUrl | VideoUrl | VideoFile  # bytes are an image


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: Sequence[ContentPart]
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


class Grammar(NamedTuple):
    notation: Literal["json", "regex", "lark"]
    source: str


@dataclass(frozen=True)
class Sampling:
    """The engine's `SamplingParams`, as they are sent: each to the protocol's field of its name."""

    do_sample: bool = False
    seed: int | None = None  # None: a random one
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    tgi_frequency_penalty: float = 0.0  # times a token's share of the prompt and answer
    frequency_penalty: float = 0.0  # OpenAI's: times its count in the answer
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: bool = False

    @classmethod
    def from_body(cls, body: object) -> Self:
        """Takes the options that a request's body has under the same names."""
        names = [option.name for option in fields(cls) if hasattr(body, option.name)]
        return cls(**{name: getattr(body, name) for name in names})


@dataclass(frozen=True)
class Job:
    """Give `prompt` as it should be tokenized, `token_ids`, or `messages` for the chat template."""

    prompt: Sequence[ContentPart] = ()
    add_special_tokens: bool = True  # to `prompt`
    token_ids: Sequence[int] = ()
    messages: Sequence[ChatMessage] = ()
    chat_ending: ChatEnding = "new_turn"
    tools: Sequence[Any] = ()  # for the chat template
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    choices: int = 1  # answers to make, each with a seed of its own
    max_new_tokens: int | None = None  # None: as many as fit
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    truncate: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    grammar: Grammar | None = None
    top_n_tokens: int = 0
    prompt_logprobs: bool = False
    prompt_top_tokens: bool = False  # `top_n_tokens` of them
    adapter: str | None = None
    speculate: int | None = None  # None: the shard's setting
    store: bool = True  # a shard that learns from its traffic may keep it
    received: float = field(default_factory=time.monotonic)

    @property
    def parts(self) -> list[ContentPart]:
        return [*self.prompt, *(part for message in self.messages for part in message.parts)]

    @property
    def videos(self) -> list[VideoFile]:
        return [part for part in self.parts if isinstance(part, VideoFile)]

    @property
    def characters(self) -> int:
        return sum(len(part) for part in self.parts if isinstance(part, str))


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

    @classmethod
    def total(cls, counts: Iterable["Speculation"]) -> Self:
        steps = drafted = accepted = 0
        for each in counts:
            steps += each.steps
            drafted += each.drafted
            accepted += each.accepted
        return cls(steps, drafted, accepted)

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
    cached_tokens: int  # those of the prompt that the prefix cache held
    generated_tokens: int
    seed: int | None  # None unless it sampled
    speculation: Speculation
    timings: Timings

    @property
    def seconds_per_token(self) -> float:
        return self.timings.inference / max(self.generated_tokens, 1)


class Update(NamedTuple):
    """The tokens of one or a few steps, for one choice."""

    choice: int  # counted through all the jobs of a request
    tokens: Sequence[Token]
    prompt: Iterable[Token] | None = None  # with the first tokens, if `prompt_logprobs` was set
    ending: Ending | None = None
    prompt_tokens: int = 0
    prompt_text: str = ""  # of a job's `token_ids`


class Answer(NamedTuple):
    """All of a choice's updates."""

    tokens: Sequence[Token]
    prompt: Iterable[Token] | None
    ending: Ending
    prompt_text: str

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob or 0.0 for token in self.tokens) / max(len(self.tokens), 1)

    def as_update(self, choice: int) -> Update:
        ending = self.ending
        return Update(
            choice, self.tokens, self.prompt, ending, ending.prompt_tokens, self.prompt_text
        )
