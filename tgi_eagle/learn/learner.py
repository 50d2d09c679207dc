"""The learner's loop: wait for traffic, train for a round, offer the candidate."""

import time
from typing import Any, Protocol

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.learn.duty_cycle import DutyCycle
from tgi_eagle.learn.first_draft import first_draft
from tgi_eagle.learn.folder import LearningFolder, Record
from tgi_eagle.learn.judge import Judge
from tgi_eagle.learn.messages import Job, Judged, Problem, Training
from tgi_eagle.learn.private_files import make_private_folder
from tgi_eagle.learn.rounds import Rounds
from tgi_eagle.learn.schedule import is_one_sided, newest_held_out
from tgi_eagle.learn.speed import Score
from tgi_eagle.learn.traffic_files import StoredSample, list_samples, read_sample
from tgi_eagle.loading.target import Target
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.features import Features

_POLL_SECONDS = 2.0
_CHECKPOINT_SECONDS = 120.0  # of processor time, which a pause does not add to
_TOO_FEW_SUBJECTS = (
    "The learner is waiting for traffic about more pictures or prompts: it holds one in ten out "
    "to judge a draft by, and trains on the others"
)


class Channel(Protocol):
    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any: ...


class Learner:
    def __init__(self, job: Job, target: Target, shard: Channel, duty: DutyCycle) -> None:
        self._job, self._target, self._shard, self._duty = job, target, shard, duty
        self._folder = LearningFolder(job.folder)
        self._checkpoint = CheckpointFile(self._folder.checkpoint)
        self._judge = Judge(target, job.options, job.costs, job.aux_layer_ids, duty.rest)
        self._incumbent = job.incumbent
        self._rounds = self._resumed()
        self._previous = job.incumbent.draft  # what the round must beat to count as a gain
        self._held_out: list[StoredSample] = []
        self._scores: list[tuple[Draft | None, Score]] = []  # on those samples
        self._unwritten: Draft | None = None  # the round's draft, while the disk is full
        self._problem = ""  # the last, which is not repeated
        self._is_training = False
        self._saved_at = time.process_time()

    def run(self) -> None:
        while True:
            if not self.run_round():
                time.sleep(_POLL_SECONDS)

    def run_round(self) -> bool:
        """False if it has to wait, for traffic or for room on the disk."""
        rounds, stored = self._rounds, list_samples(self._folder.traffic)
        rounds.take_stock(stored)
        can_judge = newest_held_out(self._job.schedule, stored)
        if not can_judge or (rounds.round is None and not rounds.begin()):
            if is_one_sided(self._job.schedule, stored):
                self._report(_TOO_FEW_SUBJECTS)
            self._set_training(False)
            return False
        assert rounds.round is not None
        while rounds.round.queue:
            self._set_training(True)
            self._duty.restart()
            try:
                rounds.update()
            except ArithmeticError:
                self._checkpoint.path.unlink(missing_ok=True)  # it would diverge again
                raise
            self._duty.rest()
            if time.process_time() - self._saved_at > _CHECKPOINT_SECONDS:
                self._save()
        if not self._offer_candidate():
            self._set_training(False)
            return False
        self._save()
        return True

    def _offer_candidate(self) -> bool:
        rounds, incumbent = self._rounds, self._incumbent
        if not (samples := self._read_held_out()):
            return False
        self._duty.restart()
        draft = self._unwritten = self._unwritten or rounds.draft()
        is_replayable = incumbent.draft is not None or incumbent.is_lookup
        record = Record(
            origin=incumbent.origin,
            learnt_tokens=rounds.progress.learnt_tokens,
            score=self._score(draft, samples),
            rival_score=self._score(incumbent.draft, samples) if is_replayable else None,
        )
        to_beat = 0.0 if self._previous is None else self._score(self._previous, samples).speed
        try:
            files = self._folder.write_candidate(draft, record)
        except (OSError, SetupError) as error:
            self._report(f"A candidate cannot be written, and waits: {one_line(error)}")
            time.sleep(self._job.schedule.retry_seconds)
            return False
        self._problem, self._unwritten = "", None
        self._shard.send(Judged())
        if self._shard.recv() == files:
            self._incumbent = incumbent._replace(draft=draft, is_lookup=False)
        rounds.end(has_gained=record.score.speed > (1 + self._job.schedule.least_gain) * to_beat)
        self._previous = draft
        self._scores = [s for s in self._scores if s[0] is draft or s[0] is self._incumbent.draft]
        return True

    def _read_held_out(self) -> list[Features]:
        held_out = newest_held_out(self._job.schedule, list_samples(self._folder.traffic))
        if held_out != self._held_out:
            self._held_out, self._scores = held_out, []
        samples = (read_sample(self._folder.traffic, sample) for sample in held_out)
        return [sample for sample in samples if sample is not None]

    def _score(self, draft: Draft | None, samples: list[Features]) -> Score:
        for judged, score in self._scores:
            if judged is draft:
                return score
        self._scores.append((draft, score := self._judge.score(draft, samples)))
        return score

    def _resumed(self) -> Rounds:
        rounds = self._new_rounds()
        try:
            if (state := self._checkpoint.load()) is not None:
                rounds.restore(state)
        except (SetupError, KeyError, TypeError, ValueError, RuntimeError) as error:
            text = f"The learner's checkpoint is damaged, so it does without: {one_line(error)}"
            self._shard.send(Problem(text))
            self._checkpoint.path.unlink(missing_ok=True)
        else:
            return rounds
        del rounds
        return self._new_rounds()

    def _new_rounds(self) -> Rounds:
        job = self._job
        start = first_draft(self._target, job.aux_layer_ids, job.incumbent.draft)
        return Rounds(self._target, self._folder.traffic, start, job.incumbent, job.schedule)

    def _save(self) -> None:
        try:
            make_private_folder(self._folder.work)
            self._checkpoint.save(self._rounds.state())
        except (OSError, SetupError) as error:
            self._report(f"The learner goes on without a checkpoint: {one_line(error)}")
        self._saved_at = time.process_time()

    def _set_training(self, is_training: bool) -> None:
        if is_training != self._is_training:
            self._is_training = is_training
            self._shard.send(Training(is_training))
            release_free_memory()

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._shard.send(Problem(problem))
