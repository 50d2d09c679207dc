"""The work of `train`, `capture` and `export`, from the paths that a user gave to the files."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import make_writable_folder
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.ranks import world_size
from tgi_eagle.drafts.checkpoint import WEIGHTS, holds_other_model, locate_draft, named_target
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.engine.builder import open_draft
from tgi_eagle.engine.ranks import load_leader_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.loading.stored import open_model
from tgi_eagle.loading.target import Target
from tgi_eagle.train.engines import Speculation
from tgi_eagle.train.flag_checks import check_flags
from tgi_eagle.train.report import TrainReport
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import (
    STARTER_LOOKBACK,
    CaptureSettings,
    DraftShape,
    Parallelism,
    Progress,
    Tell,
    TrainSettings,
)
from tgi_eagle.train.start import warm_start
from tgi_eagle.train.starter_data import picture_rows, starter_rows
from tgi_eagle.train.store import Dataset, capture_into


def run_training(
    options: ModelOptions,
    *,
    data: Path | None,
    rows: int | None,
    image_dir: Path | None,
    skips: Skips,
    capture: CaptureSettings,
    features: Path | None,
    init: str | None,
    shape: DraftShape,
    settings: TrainSettings,
    given: Collection[str],
    parallelism: Parallelism,
    out: Path,
    work_dir: Path,
    deadline: Deadline,
    progress: Progress,
    tell: Tell,
) -> TrainReport:
    """Learns from `features`, `data` or else the starter rows, from `init` or a new `shape`."""
    parallelism.check(world_size(), options.num_shard)
    if not init:
        check_flags(shape.drafter, shape, settings, given)
    if holds_other_model(out):
        raise SetupError(f"{out} holds a model that is not a draft of ours; choose another --out")
    if init:
        init_folder = locate_draft(init)
        if init_folder.resolve() == out.resolve():
            raise SetupError(f"--out would overwrite --init, {init_folder}; choose another")
        options = replace(options, draft=str(init_folder))
    dataset_for = _find_data(data, rows, image_dir, skips, is_timed=deadline != NEVER)
    with load_leader_target(options) as (target, replicas):
        if replicas.rank == 0:
            make_writable_folder(out)
        dataset = None if features else dataset_for(target)
        is_starter = bool(dataset and dataset.is_starter)
        if is_starter and not init and shape.drafter != "medusa":
            # Its samples are short, and it will be served with longer prompts.
            shape = replace(shape, lookback=shape.lookback or STARTER_LOOKBACK)
        draft = open_draft(options, target)
        if draft and KINDS[draft.config.kind].predict is None:  # before hours of answering
            raise SetupError(f"--init {init} can be served as a draft, but not trained")
        if draft:
            check_flags(draft.config.kind, shape, settings, given, init)
        start = (draft if is_starter else warm_start(draft)) if draft else shape
        speculation = Speculation(draft, "--init's draft") if draft else Speculation.at_hand(target)
        run = Run(
            target,
            start,
            settings,
            out,
            work_dir,
            deadline,
            progress,
            replicas,
            speculation,
            tell,
            parallelism,
        )
        if dataset:
            return run.from_data(dataset, capture)
        assert features is not None
        return run.from_features(features)


def run_capture(
    options: ModelOptions,
    *,
    data: Path | None,
    rows: int | None,
    image_dir: Path | None,
    skips: Skips,
    settings: CaptureSettings,
    out: Path,
    progress: Progress,
    tell: Tell,
) -> list[Path]:
    """Returns the feature files that `out` then holds."""
    dataset_for = _find_data(data, rows, image_dir, skips, is_timed=False)
    with load_leader_target(options) as (target, replicas):
        dataset, speculation = dataset_for(target), Speculation.at_hand(target)
        capture_into(
            out, target, dataset, settings, replicas, progress, speculation=speculation, tell=tell
        )
    files = list(out.glob("*.safetensors"))
    if not files:
        raise SetupError(f"nothing was captured; rows were skipped: {skips}")
    return files


def _find_data(
    data: Path | None, rows: int | None, image_dir: Path | None, skips: Skips, is_timed: bool
) -> Callable[[Target], Dataset]:
    """The user's data is read now, so that a mistake in it costs no download of the target."""
    if data is None:
        return lambda target: starter_rows(target.vision is not None, rows, is_timed, skips)
    if not data.is_dir():
        return Dataset.survey(data, skips, image_dir).for_target
    pictures = picture_rows(data, rows, is_timed, skips)

    def if_it_sees(target: Target) -> Dataset:
        if target.vision is None:
            raise SetupError(f"{data} is a folder of pictures, but this model takes text only")
        return pictures

    return if_it_sees


def run_export(
    options: ModelOptions,
    *,
    draft: str,
    model_id: str | None,
    revision: str | None,
    layout: str,
    out: Path,
) -> tuple[str, list[str]]:
    """Returns the target's id, and notes on what that layout's server will do differently."""
    folder = locate_draft(draft)
    model_id = model_id or named_target(folder)
    if not model_id:
        raise SetupError(f"{draft} does not name its target; give it as --model-id")
    target = open_model(model_id, revision)
    loaded = open_draft(replace(options, draft=str(folder)), target)
    assert loaded is not None
    caveats = export_draft(loaded, target, layout, out)
    if (folder / WEIGHTS).is_file():  # a draft that was learnt from traffic is private
        allowed = (folder / WEIGHTS).stat().st_mode | 0o700
        (out / WEIGHTS).chmod((out / WEIGHTS).stat().st_mode & allowed)
    return model_id, caveats
