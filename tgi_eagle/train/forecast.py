"""Follows a capture: its progress, and an early word on what it will yield."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tgi_eagle.train.budget import Budget
from tgi_eagle.train.expectation import GOOD_TOKENS, TOO_FEW_TOKENS, describe_expectation
from tgi_eagle.train.settings import Progress, Tell

_FIRST_SECONDS = 30  # by then the batch is usually full. It looks again whenever the time doubles
_WORTH_CORRECTING = 1.5  # a ratio to the tokens that it has foretold
_TYPICAL_ANSWERS = 32  # the first to end are the short ones
_USUAL_LENGTH = 80  # of an answer, until one has ended
_ANSWERS_UNDER_WAY = 128  # twice a batch, since their files differ in size
_SLOW_TOWER_SHARE = 0.7


@dataclass
class Forecast:
    folder: Path
    budget: Budget
    total: int  # answers, of all ranks
    earlier: int  # of those, how many the folder had
    replicas: int
    progress: Progress
    tell: Tell
    is_new_draft: bool  # otherwise the measured table does not apply
    # Of this rank's new answers that have ended.
    _answers: int = 0
    _tokens: int = 0
    _bytes: int = 0
    # At the last look.
    _looked_at: float = 0.0
    _tokens_then: int = 0
    _foretold: float = 0.0

    def count(self, tokens: int, file: Path) -> None:
        self._answers += 1
        self._tokens += tokens
        self._bytes += file.stat().st_size
        if self._answers >= _TYPICAL_ANSWERS:
            self.budget.earlier_tokens = self.earlier / self.replicas * self._length
        self.show()

    def show(self) -> None:
        budget = self.budget
        answers = min(self.total, self.earlier + self.replicas * self._answers)
        by_time = budget.elapsed / max(budget.answering_seconds, 1e-9)
        done = min(1.0, max(answers / self.total, by_time))
        of_total = "" if by_time > answers / self.total else f" of {self.total}"
        remark = f"{answers}{of_total} answers, {self.replicas * budget.tokens:,} new tokens"
        self.progress("Capturing", done, remark)
        due = 2 * self._looked_at or min(_FIRST_SECONDS, budget.answering_seconds / 2)
        if budget.elapsed >= due and budget.tokens > self._tokens_then and done < 1:
            self._look_ahead()

    def would_fill_disk(self, spare_bytes: int) -> bool:
        """Counting the answers under way. Never before there is one to learn from."""
        if not (self.earlier or self._answers):
            return False
        under_way = _ANSWERS_UNDER_WAY * self.replicas * self._bytes / max(1, self._answers)
        return shutil.disk_usage(self.folder).free < spare_bytes + under_way

    @property
    def _length(self) -> float:
        return self._tokens / self._answers if self._answers else _USUAL_LENGTH

    def _look_ahead(self) -> None:
        budget, now = self.budget, self.budget.elapsed
        rate = self.replicas * (budget.tokens - self._tokens_then) / (now - self._looked_at)
        self._looked_at, self._tokens_then = now, budget.tokens
        so_far = self.replicas * budget.tokens
        in_data = max(0.0, (self.total - self.earlier) * self._length - so_far)
        to_come = min(in_data, rate * (budget.answering_seconds - now))
        tokens = self.earlier * self._length + so_far + to_come
        if self._foretold / _WORTH_CORRECTING < tokens < self._foretold * _WORTH_CORRECTING:
            return
        self._foretold = tokens
        sentences = [
            f"At {rate:,.0f} tokens a second, {to_come / rate / 60:,.1f} more minutes of answering "
            f"will make about {float(f'{tokens:.2g}'):,.0f} tokens."
        ]
        if self.is_new_draft:
            sentences.append(describe_expectation(tokens))
        if self.is_new_draft and tokens < TOO_FEW_TOKENS:
            remedy = "more data" if to_come == in_data else "more time"
            sentences.append(f"That is too few: give it {remedy}, for {GOOD_TOKENS:,} or more.")
        self.tell(" ".join(sentences + self._warnings(to_come)))

    def _warnings(self, tokens_to_come: float) -> list[str]:
        warnings = []
        if (share := self.budget.tower_seconds / self.budget.elapsed) > _SLOW_TOWER_SHARE:
            warnings.append(
                f"Pictures take {share:.0%} of the time: ask more about each, or lower "
                "--max-image-edge and give --lookback 256."
            )
        needed = tokens_to_come * self._bytes / max(1, self._tokens)
        if needed > (free := shutil.disk_usage(self.folder).free):
            warnings.append(
                f"They need {needed / 1e9:,.1f} GB more, and {self.folder} has room for "
                f"{free / 1e9:,.1f}; `train --online` needs far less."
            )
        return warnings
