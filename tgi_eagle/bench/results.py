"""What is asked in a benchmark, and what comes of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean, median
from typing import NamedTuple

from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.video import Video

SPECULATING = "speculate "  # how the names of those contenders begin


class BenchRequest(NamedTuple):
    location: str
    messages: list[Message[bytes | Video]]
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    ignore_eos: bool = False

    @property
    def has_picture(self) -> bool:
        """Or a video."""
        return any(not isinstance(part, str) for each in self.messages for part in each.parts)


class Timed(NamedTuple):
    """One answer. The times are on the clock of `time.monotonic`."""

    text: str
    tokens: int
    asked: float
    first: float
    last: float
    steps: int = 0
    accepted: int = 0
    prompt_tokens: int | None = None  # these two are None unless a server reports them
    cached_tokens: int | None = None


def overall_speed(groups: Sequence[list[Timed]]) -> float:
    """All tokens, over the time from asking a group to its last token."""
    seconds = sum(max(a.last for a in g) - min(a.asked for a in g) for g in groups)
    return sum(answer.tokens for group in groups for answer in group) / seconds


def decoding_speed(groups: Sequence[list[Timed]]) -> float:
    """All tokens after each answer's first, over the time from a group's first to its last."""
    seconds = sum(max(a.last for a in g) - min(a.first for a in g) for g in groups)
    tokens = sum(max(0, answer.tokens - 1) for group in groups for answer in group)
    return tokens / seconds if seconds else 0.0


@dataclass
class Result:
    """One contender's answers in one case."""

    name: str
    groups: list[list[Timed]] = field(default_factory=list)  # each was asked at once
    shard_totals: Counter[str] = field(default_factory=Counter)  # of its metrics
    peak_memory_bytes: int = 0
    skips_the_tower: bool = False
    is_external: bool = False

    @property
    def speculates(self) -> bool:
        return self.name.startswith(SPECULATING)

    @property
    def has_step_counts(self) -> bool:
        return not self.is_external or any(answer.steps for answer in self.answers)

    @property
    def answers(self) -> list[Timed]:
        return [answer for group in self.groups for answer in group]

    @property
    def decoding_speed(self) -> float:
        return decoding_speed(self.groups)

    @property
    def overall_speed(self) -> float:
        return overall_speed(self.groups)

    @property
    def request_seconds(self) -> float:
        return mean(answer.last - answer.asked for answer in self.answers)

    @property
    def tokens_per_answer(self) -> float:
        return mean(answer.tokens for answer in self.answers)

    @property
    def prompt_tokens(self) -> float:
        """The mean, or 0 if they are not reported."""
        return mean(answer.prompt_tokens or 0 for answer in self.answers)

    @property
    def first_token_seconds(self) -> float:
        return median(answer.first - answer.asked for answer in self.answers)

    @property
    def tokens_per_step(self) -> float:
        steps = sum(answer.steps for answer in self.answers)
        return 1 + sum(answer.accepted for answer in self.answers) / max(1, steps)

    @property
    def step_milliseconds(self) -> dict[str, float] | None:
        totals = self.shard_totals
        if not totals["decoding_steps"]:
            return None
        draft, verify = totals["drafting_seconds"], totals["verifying_seconds"]
        parts = {
            "draft": draft,
            "verify": verify,
            "rest": totals["decoding_seconds"] - draft - verify,
        }
        return {name: 1e3 * seconds / totals["decoding_steps"] for name, seconds in parts.items()}

    def same_answers(self, other: "Result") -> int:
        pairs = zip(self.answers, other.answers, strict=True)
        return sum(ours.text.strip() == theirs.text.strip() for ours, theirs in pairs)


@dataclass
class Case:
    streams: int
    context: int | None  # the tokens that prompts were padded to
    results: list[Result] = field(default_factory=list)  # plain decoding comes first
    rounds: int = 1
    cached: bool = False
    repeats_in_a_turn: bool = False  # there are more streams than requests

    @property
    def best(self) -> Result:
        """The size of tree that is fastest on whole requests."""
        return max((r for r in self.results if r.speculates), key=lambda r: r.overall_speed)

    def __str__(self) -> str:
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        return f"{streams}, {self.context} prompt tokens" if self.context else streams
