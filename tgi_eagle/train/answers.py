"""The rows of a batch that one rank learns from.

Samples lie end to end. Row i of a sample pairs its states at position i with its token i + 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.train.context_parallel import RowSplit
from tgi_eagle.train.features import Features


@dataclass(frozen=True)
class Answers:
    """Its queries are those of this rank's rows whose token is part of an answer.

    All of it is on the host, and a rank sends its device only the rows that it asks for.
    """

    samples: Sequence[Features]
    device: torch.device
    split: RowSplit
    rows: Tensor  # [queries], ascending
    room: Tensor  # [queries], how many rows of the same answer follow
    shares: Tensor  # [queries], how many of the answers' tokens each stands for

    @classmethod
    def of(
        cls, samples: Sequence[Features], device: torch.device, group: ProcessGroup = SINGLE_PROCESS
    ) -> Self:
        """The ranks of `group` have the same samples, and split their rows."""
        rows, start = [], 0
        for sample in samples:
            rows.append(start + sample.answer_positions - 1)
            start += len(sample.tokens) - 1
        room = torch.cat([_room(sample.answer_positions) for sample in samples])
        split = RowSplit(start, group)
        whole = cls(samples, device, split, torch.cat(rows), room, torch.ones(len(room)))
        return whole._only(split.owns(whole.rows))

    def at_most(self, count: int, key: Sequence[int]) -> Self:
        """Draws up to `count` queries of each sample, which then stand for the others."""
        lengths = torch.tensor([len(sample.answer_positions) for sample in self.samples])
        shares = (lengths / count).clamp(min=1)[self._samples_of(self.rows)]
        is_drawn = self.draw(key, lambda random, size: random.permutation(size) < count)
        return replace(self, shares=shares)._only(is_drawn)

    def draw(
        self, key: Sequence[int], values: Callable[[np.random.Generator, int], np.ndarray]
    ) -> Tensor:
        """`[queries]`. It is drawn by the sample, so it does not matter which rank has a row."""
        parts = []
        for sample, origins in zip(self.samples, self.by_sample(self.rows), strict=True):
            random = np.random.default_rng([*key, int(sample.subject, 16)])
            drawn = torch.from_numpy(values(random, len(sample.answer_positions)))
            parts.append(drawn[torch.searchsorted(sample.answer_positions - 1, origins)])
        return torch.cat(parts)

    @cached_property
    def row_counts(self) -> list[int]:
        return [len(sample.tokens) - 1 for sample in self.samples]

    def ahead(self, depth: int) -> Tensor:
        """For each query, the row `depth` places on, or the last of its answer."""
        return self.rows + self.room.clamp(max=depth)

    def by_sample(self, rows: Tensor) -> list[Tensor]:
        """Ascending rows, as each sample counts them."""
        owners = self._samples_of(rows)
        counts = owners.bincount(minlength=len(self.samples)).tolist()
        return list((rows - self._starts[owners]).split(counts))

    def take(self, rows: Tensor, columns: Callable[[Features], Tensor]) -> Tensor:
        """Those ascending rows, on the device. `columns` gives all of a sample's."""
        parts = zip(self.samples, self.by_sample(rows), strict=True)
        return torch.cat([columns(sample)[own] for sample, own in parts]).to(self.device)

    def tokens(self, depth: int) -> Tensor:
        """`[queries]`: each query's own token, or the one `depth` places on."""
        return self.take(self.ahead(depth), lambda sample: sample.tokens[1:])

    def final_states(self, rows: Tensor, after: bool = False) -> Tensor:
        """The target's `[rows, hidden_size]` that chose those rows' tokens, or the next ones."""
        return self.take(rows, lambda sample: sample.final[int(after) :]).float()

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *self.row_counts]).cumsum(0)

    def _samples_of(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self._starts[1:], right=True)

    def _only(self, kept: Tensor) -> Self:
        return replace(self, rows=self.rows[kept], room=self.room[kept], shares=self.shares[kept])


def _room(positions: Tensor) -> Tensor:
    """For each of these ascending positions, how many follow it without a gap."""
    numbers = torch.arange(len(positions))
    offsets = positions - numbers  # the same throughout a run
    return torch.searchsorted(offsets, offsets, right=True) - numbers - 1
