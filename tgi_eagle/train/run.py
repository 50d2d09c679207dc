"""A whole run: features from the target or from a folder, then a draft that learns from them."""

import hashlib
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.loading.target import Target
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.corpus import Corpus, FeatureFiles
from tgi_eagle.train.evaluator import Evaluator
from tgi_eagle.train.loop import Loop
from tgi_eagle.train.mixed_precision import fast_products, with_chosen_precision
from tgi_eagle.train.settings import (
    CaptureSettings,
    DraftShape,
    Progress,
    TrainSettings,
    no_progress,
)
from tgi_eagle.train.start import blank_draft, draft_config
from tgi_eagle.train.store import Dataset, capture_into, capture_manifest, share_folder
from tgi_eagle.train.trainer import Trainer

logger = logging.getLogger(__name__)

# Of the time that is left, under a time limit.
_CAPTURE_SHARE = 0.4
_EVALUATION_SHARE = 0.25


@dataclass(frozen=True)
class TrainReport:
    answers: int
    answer_tokens: int
    updates: int
    loss: float  # of the last update
    held_out_prompts: int
    tokens_per_step: float  # on those, of the draft that was kept
    vocabulary_coverage: float


@dataclass(frozen=True)
class Run:
    target: Target
    start: DraftShape | Draft
    settings: TrainSettings
    out: Path
    work_dir: Path
    deadline: Deadline = NEVER
    progress: Progress = no_progress
    replicas: ProcessGroup = SINGLE_PROCESS

    def from_data(self, data: Dataset, capture: CaptureSettings) -> TrainReport:
        if self._wanted_aux_layer_ids:
            capture = replace(capture, aux_boundaries=self._wanted_aux_layer_ids)
        name = digest(capture_manifest(self.target, data, capture))
        folder, checkpoint = self.work_dir / f"features-{name}", self._checkpoint(name)
        if not checkpoint.path.exists():  # otherwise, learning must go on with what it began with
            deadline = self.deadline.share(_CAPTURE_SHARE)
            capture_into(folder, self.target, data, capture, self.replicas, self.progress, deadline)
        files = FeatureFiles.find(folder, self.target)
        if not len(files.names):
            raise SetupError(f"there is nothing to learn from; rows were skipped: {data.skips}")
        return self._learn(files, checkpoint)

    def from_features(self, folder: Path) -> TrainReport:
        files = FeatureFiles.find(folder, self.target)
        if self._wanted_aux_layer_ids not in (None, files.aux_layer_ids):
            raise SetupError(
                f"{folder} holds the states at boundaries {files.aux_layer_ids}, "
                f"but the draft reads {self._wanted_aux_layer_ids}"
            )
        names = hashlib.sha256(files.names.tobytes()).hexdigest()
        return self._learn(files, self._checkpoint([str(folder.resolve()), names]))

    @property
    def _wanted_aux_layer_ids(self) -> tuple[int, ...] | None:
        """Features always hold the final state, and a new draft reads whichever they hold."""
        if isinstance(self.start, DraftShape) or self.start.config.reads_final_state:
            return None
        return self.start.config.aux_layer_ids

    def _checkpoint(self, source: object) -> CheckpointFile:
        share_folder(self.work_dir, self.replicas)
        start = _identity(self.start) if isinstance(self.start, Draft) else asdict(self.start)
        # Release 0.1.0's default was False, and its checkpoints keep their names.
        settings = replace(self.settings, mixed_precision=bool(self.settings.mixed_precision))
        recipe = [source, start, asdict(settings), str(self.out.resolve())]
        return CheckpointFile.for_recipe(self.work_dir, recipe)

    def _learn(self, files: FeatureFiles, checkpoint: CheckpointFile) -> TrainReport:
        target = self.target
        # Only now, so that a checkpoint has the same name on any processor.
        settings = with_chosen_precision(self.settings, target.backend.device)
        if saved := checkpoint.load():
            names = saved["files"].numpy()
            files = replace(files, names=names.view(f"S{names.shape[1]}").ravel())
        corpus = Corpus(files, target)
        if not len(corpus.training):
            raise SetupError(f"there is nothing to learn from: {files.folder} holds no answer")
        if isinstance(start := self.start, DraftShape):
            config = draft_config(target, start, files.aux_layer_ids, settings.unroll_steps)
            token_ids = corpus.likeliest_tokens(config.draft_vocab_size)
            start = blank_draft(config, token_ids, target, settings)
        trainer = Trainer(start, target, settings, self.replicas)
        evaluator = Evaluator(
            target, corpus, start.config.aux_layer_ids, self.deadline.share(_EVALUATION_SHARE)
        )
        loop = Loop(
            trainer, corpus, evaluator, settings, self.replicas, self.out, checkpoint, self.progress
        )
        with fast_products(settings, target.backend.device):
            state = loop.run(saved, self.deadline)
        if not self.replicas.rank:
            checkpoint.path.unlink(missing_ok=True)
        return TrainReport(
            answers=len(corpus.training),
            answer_tokens=int(corpus.lengths[corpus.training].sum()),
            updates=state.updates,
            loss=state.loss,
            held_out_prompts=len(evaluator.recordings),
            tokens_per_step=state.best,
            vocabulary_coverage=evaluator.coverage(start),
        )


def _identity(draft: Draft) -> list[str]:
    weights = hashlib.sha256()
    for _, tensor in sorted(draft.tensors.items()):
        weights.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return [draft.config.model_dump_json(), weights.hexdigest()]
