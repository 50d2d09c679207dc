"""A whole run: the target answers the prompts, then the draft learns from its states."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import save_draft
from tgi_eagle.drafts.config import DraftConfig, default_boundaries
from tgi_eagle.shims.target import Target
from tgi_eagle.train import corpus
from tgi_eagle.train.capture import Capturer
from tgi_eagle.train.data import Row
from tgi_eagle.train.learner import Learner
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.workspace import Workspace

_CAPTURE_SHARE = 0.4  # of a time limit
_WARM_UP_SHARE = 0.03
_CHECKPOINT_SECONDS = 60

# Told the phase, how much of it is done (0 to 1), and a remark.
Progress = Callable[[str, float, str], None]


@dataclass(frozen=True)
class TrainReport:
    answers: int
    answer_tokens: int
    updates: int
    validation_answers: int
    vocabulary_coverage: float  # of the validation answers' tokens
    agreement: list[float]  # by unrolled step, on the validation answers


def train(
    target: Target,
    rows: list[Row],
    out: Path,
    workspace: Workspace,
    settings: TrainSettings,
    deadline: float = math.inf,
    progress: Progress = lambda phase, done, remark: None,
) -> TrainReport:
    """Writes a draft to `out`. `deadline` is on the clock of `time.monotonic`."""
    config = draft_config(target, settings)
    files = _feature_files(target, rows, config, workspace, settings)
    run = _Run(workspace, [asdict(settings), [path.name for path, _ in files]], deadline, progress)
    checkpoint = workspace.load_checkpoint(run.recipe)
    if checkpoint is None:
        capturer = Capturer(target, config.aux_boundaries, settings.max_new_tokens)
        run.capture(capturer, rows, [path for path, _ in files])
    else:  # a time limit may have left rows unanswered, and learning must go on as it began
        answered = set(checkpoint["answered"])
        files = [(path, subject) for path, subject in files if path.name in answered]
    samples = corpus.index_samples(files)
    if not samples:
        raise SetupError("there is nothing to learn from: no answer was longer than two tokens")
    training, validation = corpus.split(samples)
    token_ids = corpus.likeliest_tokens(training, config.vocab_size, config.draft_vocab_size)
    learner = Learner(config, token_ids, target, settings.seed)
    updates = run.fit(learner, training, settings, checkpoint, [s.path.name for s in samples])
    save_draft(learner.draft(), out)
    workspace.drop_checkpoint(run.recipe)

    held_out = torch.tensor([token for sample in validation for token in sample.answer])
    batches = corpus.batches(validation, settings.batch_tokens, "validation")
    return TrainReport(
        answers=len(training),
        answer_tokens=sum(len(sample.answer) for sample in training),
        updates=updates,
        validation_answers=len(validation),
        vocabulary_coverage=float(torch.isin(held_out, token_ids).float().mean()),
        agreement=learner.agreement(map(corpus.load, batches), settings.unroll_steps),
    )


def draft_config(target: Target, settings: TrainSettings) -> DraftConfig:
    """One layer of the target's own shape."""
    spec = target.spec
    return DraftConfig.model_validate(
        {
            "target_model_id": target.model_id,
            "target_layers": len(spec.layers),
            "vocab_size": spec.vocab_size,
            "draft_vocab_size": min(settings.draft_vocab_size, spec.vocab_size),
            "hidden_size": spec.hidden_size,
            "intermediate_size": spec.intermediate_size,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rms_norm_eps": spec.norm_eps,
            "rope_theta": 100_000.0,
            "mrope_section": spec.layers[0].rotary.sections,
            "aux_boundaries": default_boundaries(len(spec.layers)),
            "image_rows": settings.image_rows,
            "fc_norm": True,
            "norm_output": True,
        }
    )


def _feature_files(
    target: Target,
    rows: list[Row],
    config: DraftConfig,
    workspace: Workspace,
    settings: TrainSettings,
) -> list[tuple[Path, str]]:
    """Each row's file, whether it exists yet or not, and its subject."""
    recipe = [target.fingerprint(), config.aux_boundaries, settings.max_new_tokens]
    return [
        (workspace.features_path([*recipe, number, request]), subject)
        for number, (request, subject) in enumerate(row.digests() for row in rows)
    ]


@dataclass(frozen=True)
class _Run:
    workspace: Workspace
    recipe: object  # all that its checkpoint depends on
    deadline: float
    progress: Progress

    def capture(self, capturer: Capturer, rows: list[Row], paths: list[Path]) -> None:
        missing = [(number, row) for number, row in enumerate(rows) if not paths[number].exists()]
        done = len(rows) - len(missing)
        cutoff = time.monotonic() + (self.deadline - time.monotonic()) * _CAPTURE_SHARE
        first = [] if done else missing[:1]  # however short the time
        in_time = takewhile(lambda item: item in first or time.monotonic() < cutoff, missing)
        for number, features in capturer.answer(in_time):
            features.save(paths[number])
            done += 1
            self.progress("Answering", done / len(rows), f"{done} of {len(rows)} prompts")

    def fit(
        self,
        learner: Learner,
        samples: list[corpus.Sample],
        settings: TrainSettings,
        checkpoint: dict[str, Any] | None,
        answered: list[str],
    ) -> int:
        """Returns the number of updates. The schedule runs out with the epochs or with the time."""
        plan = [
            batch
            for epoch in range(settings.epochs)
            for batch in corpus.batches(samples, settings.batch_tokens, f"{settings.seed}/{epoch}")
        ]
        updates, done = 0, 0.0
        if checkpoint is not None:
            learner.restore(checkpoint)
            updates, done = checkpoint["updates"], checkpoint["done"]

        resumed_at, started = done, time.monotonic()
        saved = started
        while done < 1 and updates < len(plan):
            share = max(done, 0.5 / len(plan))
            rate = settings.learning_rate * min(share / _WARM_UP_SHARE, 1 - share)
            loss = learner.learn(corpus.load(plan[updates]), settings.unroll_steps, rate)
            if not math.isfinite(loss):
                raise SetupError(
                    f"the loss is {loss} after {updates} updates; lower --learning-rate"
                )
            updates, now = updates + 1, time.monotonic()
            elapsed = (now - started) / max(self.deadline - started, 1e-9)
            done = min(1.0, max(updates / len(plan), resumed_at + (1 - resumed_at) * elapsed))
            self.progress("Learning", done, f"loss {loss:.3f}")
            if now - saved > _CHECKPOINT_SECONDS:
                place = {"updates": updates, "done": done, "answered": answered}
                self.workspace.save_checkpoint(self.recipe, learner.state() | place)
                saved = now
        return updates
