"""The work of `train`, `capture` and `export`, from the paths that a user gave to the files.

`progress` is entered once the target is loaded, so that its bars do not run into the log of that.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import make_writable_folder
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import holds_other_model, locate_draft, named_target
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.engine.builder import open_draft
from tgi_eagle.engine.ranks import load_leader_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.loading.stored import open_model
from tgi_eagle.train.run import Run, TrainReport
from tgi_eagle.train.settings import CaptureSettings, DraftShape, Progress, TrainSettings
from tgi_eagle.train.start import check_shape, warm_start
from tgi_eagle.train.store import Dataset, capture_into


def run_training(
    options: ModelOptions,
    *,
    data: Path | None,
    image_dir: Path | None,
    skips: Skips,
    capture: CaptureSettings,
    features: Path | None,
    init: str | None,
    shape: DraftShape,
    settings: TrainSettings,
    out: Path,
    work_dir: Path,
    deadline: Deadline,
    progress: AbstractContextManager[Progress],
) -> TrainReport:
    """Learns from `data` or else `features`, and starts from `init` or else a new `shape`."""
    check_shape(shape)
    if holds_other_model(out):
        raise SetupError(f"{out} holds a model that is not a draft of ours; choose another --out")
    if init:
        init_folder = locate_draft(init)
        if init_folder.resolve() == out.resolve():
            raise SetupError(f"--out would overwrite --init, {init_folder}; choose another")
        options = replace(options, draft=str(init_folder))
    dataset = Dataset.survey(data, skips, image_dir) if data else None
    with load_leader_target(options) as (target, replicas), progress as show:
        if replicas.rank == 0:
            make_writable_folder(out)
        draft = open_draft(options, target)
        start = warm_start(draft) if draft else shape
        run = Run(target, start, settings, out, work_dir, deadline, show, replicas)
        if dataset:
            return run.from_data(dataset.for_target(target), capture)
        assert features is not None
        return run.from_features(features)


def run_capture(
    options: ModelOptions,
    *,
    data: Path,
    image_dir: Path | None,
    skips: Skips,
    settings: CaptureSettings,
    out: Path,
    progress: AbstractContextManager[Progress],
) -> list[Path]:
    """Returns the feature files that `out` then holds."""
    with load_leader_target(options) as (target, replicas):
        dataset = Dataset.survey(data, skips, image_dir).for_target(target)
        with progress as show:
            capture_into(out, target, dataset, settings, replicas, show)
    files = list(out.glob("*.safetensors"))
    if not files:
        raise SetupError(f"nothing was captured; rows were skipped: {skips}")
    return files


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
    return model_id, export_draft(loaded, target, layout, out)
