"""Sums the benchmark's answers up as a table."""

from dataclasses import dataclass, field
from statistics import median

from rich import box
from rich.table import Table

from tgi_eagle.cli.timing import TimedAnswer


@dataclass
class Contender:
    name: str
    speculate: int | None  # None for transformers
    answers: list[TimedAnswer] = field(default_factory=list)
    peak_memory_bytes: int = 0

    @property
    def decoding_speed(self) -> float:
        """All tokens after each answer's first, over all the time that they took."""
        seconds = sum(answer.decoding_seconds for answer in self.answers)
        return sum(len(answer.tokens) - 1 for answer in self.answers) / seconds if seconds else 0.0

    @property
    def total_seconds(self) -> float:
        return sum(answer.first_token_seconds + answer.decoding_seconds for answer in self.answers)

    @property
    def tokens_per_step(self) -> float:
        counts = [answer.speculation for answer in self.answers if answer.speculation]
        return 1 + sum(c.accepted for c in counts) / max(1, sum(c.steps for c in counts))

    def same_answers(self, other: "Contender") -> int:
        return sum(a.tokens == b.tokens for a, b in zip(self.answers, other.answers, strict=True))


def results_table(
    contenders: list[Contender], plain: Contender, outside: Contender | None
) -> Table:
    def ratio(value: float, baseline: float) -> str:
        return f"{value / baseline:.2f}x" if baseline else "-"

    rows = {
        "Tokens a step": [f"{c.tokens_per_step:.2f}" for c in contenders],
        "Decoding, tokens/s": [f"{c.decoding_speed:.1f}" for c in contenders],
        **{
            f"  against {baseline.name}": [
                ratio(c.decoding_speed, baseline.decoding_speed) for c in contenders
            ]
            for baseline in (plain, outside)
            if baseline is not None
        },
        "First token, median": [
            f"{median(a.first_token_seconds for a in c.answers):.2f} s" for c in contenders
        ],
        "End to end against plain": [
            ratio(plain.total_seconds, c.total_seconds) for c in contenders
        ],
        "Peak memory": [f"{c.peak_memory_bytes / 1e9:.2f} GB" for c in contenders],
        "Answers equal to plain": [f"{c.same_answers(plain)}/{len(c.answers)}" for c in contenders],
    }
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for contender in contenders:
        table.add_column(contender.name, justify="right")
    for name, cells in rows.items():
        table.add_row(name, *cells)
    return table
