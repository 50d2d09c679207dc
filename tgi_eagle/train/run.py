"""A whole run: features from the target or from a folder, then a draft that learns from them."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.loading.target import Target
from tgi_eagle.train.budget import estimate_learning_cost
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.corpus import Corpus, FeatureFiles
from tgi_eagle.train.engines import Speculation
from tgi_eagle.train.evaluator import Evaluator
from tgi_eagle.train.expectation import describe_expectation
from tgi_eagle.train.initial_weights import blank_draft
from tgi_eagle.train.loop import Loop
from tgi_eagle.train.mixed_precision import fast_products, with_chosen_precision
from tgi_eagle.train.report import TrainReport
from tgi_eagle.train.settings import (
    DATA_PARALLEL,
    DISK_BYTES_PER_WEIGHT,
    MOST_ANSWERS_PER_PROMPT,
    USUAL_EPOCHS,
    CaptureSettings,
    DraftShape,
    Parallelism,
    Progress,
    Tell,
    TrainSettings,
    no_progress,
    recipe_fields,
    tell_nobody,
)
from tgi_eagle.train.start import draft_config
from tgi_eagle.train.store import (
    Dataset,
    capture_into,
    capture_manifest,
    feature_name,
    share_folder,
)
from tgi_eagle.train.trainer import Trainer

_EVALUATION_SHARE = 0.1  # of the time that is left, for answering the held-out prompts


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
    speculation: Speculation | None = None  # for the target's answers
    tell: Tell = tell_nobody
    parallelism: Parallelism = DATA_PARALLEL

    def from_data(self, data: Dataset, capture: CaptureSettings) -> TrainReport:
        if self._wanted_aux_layer_ids:
            capture = replace(capture, aux_boundaries=self._wanted_aux_layer_ids)
        name = digest(capture_manifest(self.target, data, capture))
        folder = self.work_dir / f"features-{name}"
        checkpoint = self._checkpoint([name, data.rows] if data.is_starter else name)
        if not checkpoint.path.exists():  # otherwise, learning must go on with what it began with
            self._capture(folder, data, capture)
        files = FeatureFiles.find(folder, self.target)
        # A run with more starter rows shares the folder.
        end = feature_name(data.rows * MOST_ANSWERS_PER_PROMPT).encode()
        files = replace(files, names=files.names[files.names < end])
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

    def _capture(self, folder: Path, data: Dataset, capture: CaptureSettings) -> None:
        target, cost, spare_bytes = self.target, None, 0
        config = self._config(capture.aux_layer_ids(target.spec))
        if self.deadline != NEVER:
            is_online = not capture.keep_states
            cost = estimate_learning_cost(target, config, self.settings, is_online)
        if self.deadline != NEVER or data.is_starter:  # the amount is ours to choose
            weights = sum(map(math.prod, config.tensor_shapes().values()))
            spare_bytes = DISK_BYTES_PER_WEIGHT * weights
        capture_into(
            folder,
            target,
            data,
            capture,
            self.replicas,
            self.progress,
            self.deadline,
            learning=cost,
            speculation=self.speculation,
            tell=self.tell,
            is_new_draft=isinstance(self.start, DraftShape),
            spare_bytes=spare_bytes,
        )

    def _config(self, aux_layer_ids: tuple[int, ...]) -> DraftConfig:
        if isinstance(self.start, Draft):
            return self.start.config
        return draft_config(self.target, self.start, aux_layer_ids, self.settings.unroll_steps)

    @property
    def _kind(self) -> str:
        return self.start.config.kind if isinstance(self.start, Draft) else self.start.drafter

    @property
    def _wanted_aux_layer_ids(self) -> tuple[int, ...] | None:
        """Features always hold the final state, and a new draft reads whichever they hold."""
        if isinstance(self.start, DraftShape) or self.start.config.reads_final_state:
            return None
        return self.start.config.aux_layer_ids

    def _checkpoint(self, source: object) -> CheckpointFile:
        share_folder(self.work_dir, self.replicas)
        first, is_block = self.start, KINDS[self._kind].has_anchors
        start = _identity(first) if isinstance(first, Draft) else recipe_fields(first, is_block)
        # What is left to us goes by release 0.1.0's default, so its checkpoints keep their names.
        settings = replace(
            self.settings,
            epochs=self.settings.epochs or USUAL_EPOCHS,
            mixed_precision=bool(self.settings.mixed_precision),
        )
        recipe = [source, start, recipe_fields(settings, is_block), str(self.out.resolve())]
        return CheckpointFile.for_recipe(self.work_dir, recipe)

    def _learn(self, files: FeatureFiles, checkpoint: CheckpointFile) -> TrainReport:
        target = self.target
        # Only now, so that a checkpoint has the same name on any processor.
        settings = with_chosen_precision(self.settings, target.backend.device)
        if saved := checkpoint.load(mmap=True):
            names = saved["files"].numpy().copy()
            files = replace(files, names=names.view(f"S{names.shape[1]}").ravel())
        self.progress("Preparing", 0, "reading the answers, and answering the held-out prompts")
        corpus = Corpus(files, target)
        if not len(corpus.training):
            raise SetupError(f"there is nothing to learn from: {files.folder} holds no answer")
        tokens = int(corpus.lengths[corpus.training].sum())
        is_new_draft = isinstance(self.start, DraftShape)
        amount = f"There are {len(corpus.training):,} answers of {tokens:,} tokens to learn from."
        self.tell(f"{amount} {describe_expectation(tokens)}" if is_new_draft else amount)
        if isinstance(start := self.start, DraftShape):
            config = self._config(files.aux_layer_ids)
            token_ids = corpus.likeliest_tokens(config.draft_vocab_size)
            start = blank_draft(config, token_ids, target, settings)
        trainer = Trainer(start, target, settings, self.replicas, self.parallelism)
        start = replace(start, tensors={})  # a rank should keep only the trainer's share of them
        answering = self.deadline.share(_EVALUATION_SHARE)
        evaluator = Evaluator(
            target, corpus, start.config.aux_layer_ids, answering, self.speculation
        )
        rival, rival_tokens_per_step = evaluator.best_rival(settings.speculate)
        loop = Loop(
            trainer, corpus, evaluator, settings, self.replicas, self.out, checkpoint, self.progress
        )
        resumed = loop.resume(saved) if saved else None
        del saved  # mapped, it would keep its room on the disk when the next one replaces it
        with fast_products(settings, target.backend.device):
            state = loop.run(resumed, self.deadline)
        if not self.replicas.rank:
            checkpoint.path.unlink(missing_ok=True)
        return TrainReport(
            answers=len(corpus.training),
            answer_tokens=tokens,
            updates=state.updates,
            loss=state.loss,
            held_out_prompts=len(evaluator.recordings),
            tokens_per_step=state.best,
            vocabulary_coverage=evaluator.coverage(start),
            epochs=state.tokens / tokens,
            rival=rival,
            rival_tokens_per_step=rival_tokens_per_step,
            is_new_draft=is_new_draft,
        )


def _identity(draft: Draft) -> list[str]:
    weights = hashlib.sha256()
    for _, tensor in sorted(draft.tensors.items()):
        weights.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return [draft.config.model_dump_json(), weights.hexdigest()]
