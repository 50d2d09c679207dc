"""The training loop: its schedule, its checkpoints, and which draft it keeps."""

import math
import time
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.corpus import Corpus
from tgi_eagle.train.evaluator import Evaluator
from tgi_eagle.train.output import replace_draft, weights_hash
from tgi_eagle.train.settings import MOST_TIMED_EPOCHS, USUAL_EPOCHS, Progress, TrainSettings
from tgi_eagle.train.trainer import Trainer

_WARMUP_SHARE = 0.03
_EVALUATIONS = 4  # evenly spaced, the last at the end
_CHECKPOINT_SECONDS = 60


@dataclass
class TrainState:
    """How far a run has come."""

    epochs: int = USUAL_EPOCHS  # that it may take at most
    updates: int = 0
    tokens: int = 0
    done: float = 0.0  # the share of the schedule
    judgements: int = 0  # evaluations so far; checkpoints hold it under this name
    loss: float = math.nan
    best: float = 0.0  # tokens a step of the draft that has been written
    written: str = ""  # the hash of its weights


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    corpus: Corpus
    evaluator: Evaluator
    settings: TrainSettings
    replicas: ProcessGroup
    out: Path
    checkpoint: CheckpointFile
    progress: Progress

    def resume(self, saved: dict[str, Any]) -> TrainState:
        self.trainer.restore(saved)
        state = TrainState(**saved["place"])
        if state.written and state.written != weights_hash(self.out):
            state.best = 0.0  # the draft that scored it is no longer there
        return state

    def run(self, resumed: TrainState | None, deadline: Deadline) -> TrainState:
        """The schedule runs out with the epochs or with the time, whichever ends first."""
        settings, corpus = self.settings, self.corpus
        state = resumed or TrainState(USUAL_EPOCHS if deadline == NEVER else MOST_TIMED_EPOCHS)
        state.epochs = settings.epochs or state.epochs
        total = state.epochs * int(corpus.lengths[corpus.training].sum())
        batches = corpus.batches(settings.batch_tokens, state.epochs, settings.seed)
        resumed_at = state.done
        started = last_saved = time.monotonic()
        evaluation_seconds = 0.0
        for batch in islice(batches, state.updates, None):
            if state.done >= 1:
                break
            began = time.monotonic()
            self._update(state, batch, total)
            now = time.monotonic()
            # It must leave time for one more update as long as this one, and for an evaluation.
            allowed = deadline.at - started - (now - began) - 1.5 * evaluation_seconds
            by_time = resumed_at + (1 - resumed_at) * (now - started) / max(allowed, 1e-9)
            done = min(1.0, max(state.tokens / total, by_time))
            state.done = self.replicas.broadcast_object(done)
            due = int(state.done * _EVALUATIONS)
            if due > state.judgements:
                state.judgements = due
                self._keep_if_best(state)
                evaluation_seconds = time.monotonic() - now
            best = f", {state.best:.2f} tokens a step" if state.best else ""
            self.progress("Learning", state.done, f"loss {state.loss:.3f}{best}")
            is_save_due = state.done < 1 and now - last_saved > _CHECKPOINT_SECONDS
            if self.replicas.broadcast_object(is_save_due):
                self._save(state)
                last_saved = now
        if state.done < 1:  # it was resumed with fewer epochs than it had behind it
            self._keep_if_best(state)
        return state

    def _update(self, state: TrainState, batch: list[int], total: int) -> None:
        tokens = int(self.corpus.lengths[batch].sum())
        # The first update would otherwise have a learning rate of zero.
        share = max(state.done, min(0.5, 0.5 * tokens / total))
        rate = self.settings.learning_rate * min(share / _WARMUP_SHARE, 1 - share)
        places = self.trainer.own_samples(self.corpus.lengths[batch].tolist())
        own = self.corpus.load([batch[place] for place in places])
        state.loss = self.trainer.learn(own, tokens, rate, state.updates)
        if not math.isfinite(state.loss):
            raise SetupError(
                f"the loss is {state.loss} after {state.updates} updates; lower --learning-rate"
            )
        state.updates += 1
        state.tokens += tokens

    def _keep_if_best(self, state: TrainState) -> None:
        """With no held-out prompt, the newest counts as the best."""
        draft = self.trainer.draft()
        if self.replicas.rank:
            return
        score = 0.0
        if self.evaluator.recordings:
            try:
                score = self.evaluator.tokens_per_step(draft, self.settings.speculate)
            except ArithmeticError as error:
                raise SetupError(f"{error}; lower --learning-rate") from error
        if score >= state.best:
            state.written = replace_draft(draft, self.out, own=state.written)
            state.best = score

    def _save(self, state: TrainState) -> None:
        learnt, names = self.trainer.state(), self.corpus.files.names
        if self.replicas.rank == 0:
            files = torch.from_numpy(names.view("u1").reshape(len(names), -1))
            self.checkpoint.save(learnt | {"place": asdict(state), "files": files})
        # If that fails, the others hear of it here, and not in the middle of an update.
        self.replicas.broadcast_object(None)
