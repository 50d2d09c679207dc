"""What is asked in a benchmark, and what comes of it."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from tgi_eagle.inputs.chat import Message


class BenchRequest(NamedTuple):
    location: str
    messages: list[Message[bytes]]
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0


class Timed(NamedTuple):
    """One answer. The times are on the clock of `time.monotonic`."""

    text: str
    tokens: int
    asked: float
    first: float
    last: float
    steps: int = 0
    accepted: int = 0


@dataclass
class Result:
    """One contender's answers in one case."""

    name: str
    groups: list[list[Timed]] = field(default_factory=list)  # each was asked at once
    shard_totals: Counter[str] = field(default_factory=Counter)  # of its metrics
    peak_memory_bytes: int = 0
    skips_the_tower: bool = False

    @property
    def answers(self) -> list[Timed]:
        return [answer for group in self.groups for answer in group]

    @property
    def decoding_speed(self) -> float:
        """All tokens after each answer's first, over the time from a group's first to its last."""
        seconds = sum(max(a.last for a in g) - min(a.first for a in g) for g in self.groups)
        return sum(answer.tokens - 1 for answer in self.answers) / seconds if seconds else 0.0

    @property
    def overall_speed(self) -> float:
        seconds = sum(max(a.last for a in g) - min(a.asked for a in g) for g in self.groups)
        return sum(answer.tokens for answer in self.answers) / seconds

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

    def __str__(self) -> str:
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        return f"{streams}, {self.context} prompt tokens" if self.context else streams
