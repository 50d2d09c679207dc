"""Trains a draft in rounds on stored traffic, each from the last one's weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dspark import MARKOV_OUTPUT
from tgi_eagle.learn.first_draft import block_size
from tgi_eagle.learn.messages import Incumbent
from tgi_eagle.learn.schedule import Round, Schedule, is_held_out, peak_rate, plan_round
from tgi_eagle.learn.traffic import MAX_ANSWER_TOKENS
from tgi_eagle.learn.traffic_files import StoredSample, read_sample
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.mixed_precision import mixed_precision_pays
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.trainer import Trainer

BATCH_ROWS = 4096  # a batch also ends here, or one of short answers would hold too many prompts


@dataclass
class Progress:
    is_warm: bool  # it began with a trained draft
    learnt_tokens: int  # each counted once
    rounds: int = 0
    last_round_tokens: int = 0
    has_gained: bool = False  # in the last round


class Rounds:
    def __init__(
        self, target: Target, traffic: Path, start: Draft, incumbent: Incumbent, schedule: Schedule
    ) -> None:
        self._target, self._traffic, self._schedule = target, traffic, schedule
        self._start = start
        anchors, self._batch_anchors = anchor_limits(start.config)
        is_mixed = mixed_precision_pays(target.backend.device)
        self._settings = TrainSettings(mixed_precision=is_mixed, anchors=anchors)
        config = start.config.model_dump_json(exclude={"target_model_id", "target_fingerprint"})
        self._lineage = incumbent.origin + config
        self._trainer = Trainer(self._start, target, self._settings)
        self._samples: dict[int, StoredSample] = {}  # those to train on, by their serials
        self._seen: set[int] = set()  # the serials of those that it has trained on
        self.progress = Progress(incumbent.draft is not None, incumbent.learnt_tokens)
        self.round: Round | None = None

    def draft(self) -> Draft:
        return self._trainer.draft()

    def take_stock(self, stored: Sequence[StoredSample]) -> None:
        self._samples = {sample.serial: sample for sample in stored if not is_held_out(sample)}
        self._seen &= self._samples.keys()

    def begin(self) -> bool:
        """False if there is nothing to gain until more traffic comes."""
        progress = self.progress
        self.round = plan_round(
            self._schedule,
            list(self._samples.values()),
            self._seen,
            progress.last_round_tokens,
            progress.has_gained,
            seed=progress.rounds,
        )
        if self.round is None:
            return False
        draft = self.draft()
        if not any(name.endswith(HEAD) for name in draft.tensors):
            draft = with_vocabulary(draft, self._likeliest_tokens(draft.token_ids))
        self._train_from(draft)
        return True

    def update(self) -> None:
        """One batch of the round. Samples that have been deleted or damaged are passed over."""
        assert self.round is not None
        queue, wanted = self.round.queue, self.round.batch_tokens(self._schedule)
        batch: list[Features] = []
        tokens = rows = anchors = 0
        while queue and tokens < max(1, wanted):
            if rows >= BATCH_ROWS or anchors >= self._batch_anchors:
                break
            if (sample := self._samples.get(queue.pop())) is None:
                self.round.skip_deleted()
                continue
            is_new = sample.serial not in self._seen
            self._seen.add(sample.serial)
            if (features := read_sample(self._traffic, sample)) is not None:
                batch.append(features)
                tokens += sample.answer_tokens
                rows += len(features.tokens)
                anchors += min(sample.answer_tokens, self._settings.anchors)
                self.progress.learnt_tokens += sample.answer_tokens if is_new else 0
        if not batch:
            return
        peak = peak_rate(self._schedule, self.progress.is_warm, self._target.spec.hidden_size)
        rate = peak * self.round.rate_share(tokens)
        # `update` seeds the draw of anchors, so a sample gets others in each pass.
        loss = self._trainer.learn(batch, tokens, rate, update=self.round.done_tokens)
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss is {loss}")
        self.round.done_tokens += tokens

    def end(self, has_gained: bool) -> None:
        assert self.round is not None
        self.progress.rounds += 1
        self.progress.last_round_tokens = self.round.tokens
        self.progress.has_gained = has_gained
        self.round = None

    def state(self) -> dict[str, Any]:
        return {
            "lineage": self._lineage,
            "trainer": self._trainer.state(),
            "token_ids": self._start.token_ids,
            "progress": asdict(self.progress),
            "seen": sorted(self._seen),
            "round": None if self.round is None else asdict(self.round),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The state of learning that began with another draft is passed over."""
        if state["lineage"] != self._lineage:
            return
        self._train_from(replace(self._start, token_ids=state["token_ids"].clone()))
        self._trainer.restore(state["trainer"])
        self.progress = Progress(**state["progress"])
        self._seen = set(state["seen"])
        self.round = None if state["round"] is None else Round(**state["round"])

    def _train_from(self, draft: Draft) -> None:
        del self._trainer  # there is memory for only one
        self._start = draft
        self._trainer = Trainer(draft, self._target, self._settings)

    def _likeliest_tokens(self, current: Tensor) -> Tensor:
        """Those that most answers use. Ties go to the current ones, and then to lower ids."""
        uses = torch.zeros(self._target.spec.vocab_size, dtype=torch.int64)
        uses[current] = 1
        for sample in self._samples.values():
            if (features := read_sample(self._traffic, sample)) is not None:
                uses[features.tokens[features.answer_positions].unique()] += 2
        return uses.argsort(descending=True, stable=True)[: len(current)].sort().values


def anchor_limits(config: DraftConfig) -> tuple[int, int]:
    """The most answer tokens of a sample that an update learns from, and the count that ends a
    batch. Each costs a whole block, so these keep an update to the rows of EAGLE-3's passes.
    """
    passes = TrainSettings.unroll_steps
    rows = max(passes, block_size(config) or passes)
    return MAX_ANSWER_TOKENS * passes // rows, Schedule.batch_tokens * passes // rows


def with_vocabulary(draft: Draft, token_ids: Tensor) -> Draft:
    """For a draft that borrows its head. A Markov head keeps the rows of the tokens that stay."""
    tensors, name = draft.tensors, f"{MARKOV_OUTPUT}.weight"
    if name in tensors:
        by_token = tensors[name].new_zeros(draft.config.vocab_size, tensors[name].shape[1])
        by_token[draft.token_ids] = tensors[name]
        tensors = tensors | {name: by_token[token_ids]}
    return replace(draft, tensors=tensors, token_ids=token_ids)
