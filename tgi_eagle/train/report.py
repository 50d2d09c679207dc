"""What a run achieved, and its account to the user. This imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path

from tgi_eagle.train.expectation import BREAK_EVEN, GOOD_TOKENS, TOO_FEW_TOKENS


@dataclass(frozen=True)
class TrainReport:
    answers: int
    answer_tokens: int
    updates: int
    loss: float  # of the last update
    held_out_prompts: int
    tokens_per_step: float  # on those, of the draft that was kept
    vocabulary_coverage: float
    epochs: float = 0.0
    rival: str = ""  # the best that the user had before: lookup, the shipped draft or --init's
    rival_tokens_per_step: float = 0.0
    is_new_draft: bool = True

    def describe(self, out: Path, speculate: int, more_data: str) -> str:
        """`more_data` says how this user can get more."""
        lines = [
            f"Wrote {out}, after {self.updates} updates on {self.answers} answers "
            f"of {self.answer_tokens} tokens in all. The last loss was {self.loss:.4f}."
        ]
        if self.held_out_prompts:
            lines.append(
                f"On {self.held_out_prompts} prompts that it never saw, it gives "
                f"{self.tokens_per_step:.2f} tokens a step at --speculate {speculate}, and "
                f"its vocabulary covers {self.vocabulary_coverage:.1%} of the tokens."
            )
        else:
            lines.append("It was not measured: no prompt could be held out and answered in time.")
        verdict = self._verdict()
        if verdict:
            lines.append(verdict)
        if self.is_new_draft and self.answer_tokens < TOO_FEW_TOKENS:
            lines.append(
                f"It had too little data: a good draft takes {GOOD_TOKENS:,} tokens or more. "
                f"{more_data}"
            )
        elif self.epochs < 1:
            lines.append(
                f"It had time for only {self.epochs:.0%} of the answers. Raise --max-minutes."
            )
        elif verdict:
            lines.append(more_data)
        return "\n".join(lines)

    def _verdict(self) -> str | None:
        if not self.held_out_prompts:
            return None
        if self.tokens_per_step <= self.rival_tokens_per_step:
            return (
                f"That is no better than {self.rival}, which gives "
                f"{self.rival_tokens_per_step:.2f} on those prompts, so serve without this draft."
            )
        if self.tokens_per_step < BREAK_EVEN:
            return (
                f"That is no better than having no draft, since it takes about {BREAK_EVEN} to "
                "repay the time of drafting, so serve without it."
            )
        return None
