"""The training loop: its schedule, its checkpoints, and which draft it keeps."""

import math
import time
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import Group
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.corpus import Corpus
from tgi_eagle.train.evaluator import Judge
from tgi_eagle.train.output import replace_draft, weights_hash
from tgi_eagle.train.settings import Progress, TrainSettings
from tgi_eagle.train.trainer import Learner

_WARM_UP_SHARE = 0.03
_JUDGEMENTS = 4  # evenly spaced, the last at the end
_CHECKPOINT_SECONDS = 60


@dataclass
class Place:
    """How far a run has come."""

    updates: int = 0
    tokens: int = 0
    done: float = 0.0  # the share of the schedule
    judgements: int = 0
    loss: float = math.nan
    best: float = 0.0  # tokens a step of the draft that has been written
    written: str = ""  # the hash of its weights


@dataclass(frozen=True)
class Loop:
    learner: Learner
    corpus: Corpus
    judge: Judge
    settings: TrainSettings
    replicas: Group
    out: Path
    checkpoint: CheckpointFile
    progress: Progress

    def run(self, saved: dict[str, Any] | None, deadline: Deadline) -> Place:
        """The schedule runs out with the epochs or with the time, whichever ends first."""
        settings, corpus, place = self.settings, self.corpus, Place()
        if saved is not None:
            self.learner.restore(saved)
            place = Place(**saved["place"])
            if place.written and place.written != weights_hash(self.out):
                place.best = 0.0  # the draft that scored it is no longer there
        total = settings.epochs * int(corpus.lengths[corpus.training].sum())
        batches = corpus.batches(settings.batch_tokens, settings.epochs, settings.seed)
        resumed_at, started = place.done, time.monotonic()
        last_saved, judging_seconds = started, 0.0
        for batch in islice(batches, place.updates, None):
            if place.done >= 1:
                break
            began = time.monotonic()
            self._update(place, batch, total)
            now = time.monotonic()
            # It must leave time for one more update as long as this one, and for a judgement.
            allowed = deadline.at - started - (now - began) - 1.5 * judging_seconds
            by_time = resumed_at + (1 - resumed_at) * (now - started) / max(allowed, 1e-9)
            place.done = self.replicas.agree(min(1.0, max(place.tokens / total, by_time)))
            if (due := int(place.done * _JUDGEMENTS)) > place.judgements:
                place.judgements = due
                self._keep_if_best(place)
                judging_seconds = time.monotonic() - now
            best = f", {place.best:.2f} tokens a step" if place.best else ""
            self.progress("Learning", place.done, f"loss {place.loss:.3f}{best}")
            if not self.replicas.rank and place.done < 1 and now - last_saved > _CHECKPOINT_SECONDS:
                self._save(place)
                last_saved = now
        return place

    def _update(self, place: Place, batch: list[int], total: int) -> None:
        tokens = int(self.corpus.lengths[batch].sum())
        share = max(place.done, min(0.5, 0.5 * tokens / total))
        rate = self.settings.learning_rate * min(share / _WARM_UP_SHARE, 1 - share)
        own = self.corpus.load(batch[self.replicas.rank :: self.replicas.size])
        place.loss = self.learner.learn(own, tokens, rate, place.updates)
        if not math.isfinite(place.loss):
            raise SetupError(
                f"the loss is {place.loss} after {place.updates} updates; lower --learning-rate"
            )
        place.updates, place.tokens = place.updates + 1, place.tokens + tokens

    def _keep_if_best(self, place: Place) -> None:
        """With no held-out prompt, the newest counts as the best."""
        if self.replicas.rank:
            return
        draft, score = self.learner.draft(), 0.0
        if self.judge.recordings:
            try:
                score = self.judge.tokens_per_step(draft, self.settings.speculate)
            except ArithmeticError as error:
                raise SetupError(f"{error}; lower --learning-rate") from error
        if score >= place.best:
            place.written = replace_draft(draft, self.out, own=place.written)
            place.best = score

    def _save(self, place: Place) -> None:
        names = self.corpus.files.names
        files = torch.from_numpy(names.view("u1").reshape(len(names), -1))
        self.checkpoint.save(self.learner.state() | {"place": asdict(place), "files": files})
