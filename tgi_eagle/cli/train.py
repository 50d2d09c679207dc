"""`tgi-eagle train`: a draft for a target, from a file of prompts."""

import math
import time
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console
from rich.progress import Progress, TaskID
from typer import Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.process import configure_logging
from tgi_eagle.core.errors import SetupError
from tgi_eagle.train.data import read_rows
from tgi_eagle.train.settings import TrainSettings

_DEFAULTS = TrainSettings()
_LOG_SECONDS = 60


def train(
    data: Annotated[Path, Option(help="A JSONL file of OpenAI-style `messages` rows.")],
    out: Annotated[Path, Option(help="The folder to write the draft to.")],
    max_minutes: Annotated[
        float | None, Option(min=0, help="Use less of the data, or fewer epochs, to end in time.")
    ] = None,
    work_dir: Annotated[
        Path | None, Option(help="Where a stopped run resumes from.", show_default="OUT/work")
    ] = None,
    max_new_tokens: Annotated[
        int, Option(min=3, help="Of each answer that the target writes.")
    ] = _DEFAULTS.max_new_tokens,
    draft_vocab_size: Annotated[
        int, Option(min=1, help="How many of the likeliest tokens the draft can propose.")
    ] = _DEFAULTS.draft_vocab_size,
    image_rows: Annotated[
        Literal["placeholder", "vision"], Option(help="The embeddings that it reads for an image.")
    ] = _DEFAULTS.image_rows,
    unroll_steps: Annotated[
        int, Option(min=1, help="The depth of training-time test.")
    ] = _DEFAULTS.unroll_steps,
    epochs: Annotated[int, Option(min=1)] = _DEFAULTS.epochs,
    learning_rate: Annotated[float, Option(min=1e-8)] = _DEFAULTS.learning_rate,
    batch_tokens: Annotated[
        int, Option(min=1, help="Answer tokens an update.")
    ] = _DEFAULTS.batch_tokens,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = _DEFAULTS.seed,
    model_id: flags.ModelId = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    backend: flags.Backend = None,
    max_image_edge: flags.MaxImageEdge = None,
) -> None:
    """Train a draft: the target answers the prompts, and the draft learns from its answers."""
    deadline = time.monotonic() + (math.inf if max_minutes is None else 60 * max_minutes)
    configure_logging(verbose=False)
    rows = read_rows(data)

    from tgi_eagle.drafts.checkpoint import holds_other_model
    from tgi_eagle.engine.loading import open_target
    from tgi_eagle.train import run
    from tgi_eagle.train.workspace import Workspace

    if holds_other_model(out):
        raise SetupError(f"{out} holds a model that is not a draft; choose another --out")
    settings = TrainSettings(
        max_new_tokens=max_new_tokens,
        draft_vocab_size=draft_vocab_size,
        image_rows=image_rows,
        unroll_steps=unroll_steps,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_tokens=batch_tokens,
        seed=seed,
    )
    target = open_target(flags.model_options(model_id, revision, dtype, backend, max_image_edge))
    out.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(work_dir or out / "work")
    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as bars:
        report = run.train(target, rows, out, workspace, settings, deadline, _Display(bars).show)

    print(
        f"Wrote {out}, after {report.updates} updates on {report.answers} answers "
        f"of {report.answer_tokens} tokens in all."
    )
    if report.validation_answers:
        print(
            f"On {report.validation_answers} answers that it never saw, its vocabulary covers "
            f"{report.vocabulary_coverage:.1%} of the tokens, and by depth its favourite is the "
            f"target's {', '.join(f'{share:.1%}' for share in report.agreement)} of the time."
        )


class _Display:
    """A bar for each phase on a terminal; in a log, a line a minute."""

    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._logged = time.monotonic()

    def show(self, phase: str, done: float, remark: str) -> None:
        if phase not in self._tasks:
            self._tasks[phase] = self._bars.add_task(phase, total=1)
        self._bars.update(self._tasks[phase], completed=done, description=f"{phase}: {remark}")
        if self._bars.disable and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self._bars.console.print(f"{phase} {done:.0%}: {remark}")
