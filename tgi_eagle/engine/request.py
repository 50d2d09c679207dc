"""What a caller asks of the engine, and what it gets back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Self

from torch import Tensor

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.grammar import Constraint
from tgi_eagle.inputs.prompt import Prompt


class Watermark(NamedTuple):
    gamma: float  # the share of the vocabulary that is favoured
    delta: float  # what is added to its logits


@dataclass(frozen=True)
class SamplingParams:
    """TGI's parameters, OpenAI's two penalties and bias, and vLLM's `min_p`."""

    do_sample: bool = False
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0: all
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    tgi_frequency_penalty: float = 0.0  # times a token's share of the prompt and answer
    frequency_penalty: float = 0.0  # times its count in the answer
    presence_penalty: float = 0.0  # once, if it is in the answer
    watermark: Watermark | None = None
    min_p: float = 0.0  # the least share of the likeliest token's probability
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("seed", 0 <= self.seed < 2**64, "from 0 to 2^64 - 1"),
            ("temperature", 0 < self.temperature < math.inf, "above 0"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("typical_p", 0 < self.typical_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("tgi_frequency_penalty", math.isfinite(self.tgi_frequency_penalty), "finite"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
        ):
            if not valid:
                raise RequestError(
                    f"`{name.removeprefix('tgi_')}` must be {rule}, not {getattr(self, name)}"
                )
        # Float32 could not divide by one beyond these, and it would choose the same tokens.
        object.__setattr__(self, "temperature", min(max(self.temperature, 1e-37), 1e37))

    @property
    def samples(self) -> bool:
        """As in TGI, any setting that shapes the distribution turns sampling on."""
        return self.do_sample or self.temperature != 1 or self.truncates

    @property
    def truncates(self) -> bool:
        return (self.min_p, self.top_k, self.top_p, self.typical_p) != (0, 0, 1, 1)

    @property
    def reads_history(self) -> bool:
        """Whether a choice depends on the tokens before it, beyond their logits."""
        penalties = (
            self.tgi_frequency_penalty,
            self.frequency_penalty,
            self.presence_penalty,
        )
        return bool(self.watermark) or self.repetition_penalty != 1 or any(penalties)


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_sequences: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_n_tokens: int = 0
    speculate: int | None = None  # the most draft nodes a step; None: the engine's setting
    grammar: Constraint | None = None
    prompt_logprobs: bool = False
    adapter: int = 0  # its number among the target's; 0: none
    prompt_top_n_tokens: int = 0  # with `prompt_logprobs`
    min_tokens: int = 0  # nothing but the length limit ends an answer within these
    stop_token_ids: frozenset[int] = frozenset()  # end the answer as EOS does
    skip_special_tokens: bool = True
    output_logits: bool = False  # of the tokens that are chosen on the host
    store: bool = True  # a shard that learns from its traffic may keep it

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise RequestError("`max_new_tokens` must be at least 1")
        if self.min_tokens > self.max_new_tokens:
            raise RequestError(
                f"`min_tokens` is {self.min_tokens}, and the answer may have {self.max_new_tokens}"
            )
        if "" in self.stop_sequences:
            raise RequestError("a stop sequence must not be empty")


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    text: str
    special: bool
    top: tuple["Token", ...] = ()  # the likeliest tokens at its position


class FinishReason(Enum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"
    ERROR = "error"


@dataclass
class SpeculationStats:
    steps: int = 0  # target passes after the prompt
    drafted: int = 0
    accepted: int = 0  # tokens emitted beyond one a step


@dataclass(frozen=True)
class Completion:
    """A whole answer."""

    tokens: list[Token]
    text: str  # with its stop sequence, and without special tokens
    finish_reason: FinishReason
    error: str | None
    stats: SpeculationStats
    reused_prompt_tokens: int  # found in the prefix cache
    logits: list[Tensor]  # [vocab_size] for each token, with `output_logits`

    @classmethod
    def refusal(cls, error: str) -> Self:
        return cls([], "", FinishReason.ERROR, error, SpeculationStats(), 0, [])


class StepOutput(NamedTuple):
    """What one step did for one request."""

    request_id: int
    tokens: list[Token]  # the new ones
    completion: Completion | None  # in its last output
    scored_prompt: list[Token]  # in its first output, with `prompt_logprobs`
