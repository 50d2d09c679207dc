"""`tgi-eagle capture`: a target's hidden states for a file of chats, to train on later."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.progress import showing_progress
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.ranks import load_leader_target
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.settings import MOST_ANSWERS_PER_PROMPT, CaptureSettings

DATA_HELP = "JSONL, JSON or Parquet, with rows of `messages`, `conversations` or `prompt`."


def _data_flag(meaning: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=meaning, rich_help_panel="Data", **options)


ImageDir = Annotated[
    Path | None, _data_flag("What image paths start from.", show_default="the data's folder")
]
Strict = Annotated[
    bool, _data_flag("Stop at the first bad row, instead of skipping it.", "--strict")
]
CAPTURE: flags.Flags = {
    "max_new_tokens": Annotated[int, _data_flag("Of each answer that the target writes.", min=3)],
    "answers_per_prompt": Annotated[
        int, _data_flag("That the target writes.", min=1, max=MOST_ANSWERS_PER_PROMPT)
    ],
    "regenerate": Annotated[
        bool, _data_flag("Replace the data's answers with the target's.", "--regenerate")
    ],
    "aux_boundaries": Annotated[
        Any,
        _data_flag(
            "The states that the draft reads.",
            parser=flags.numbers,
            metavar="B,B,B",
            show_default="2, N/2, N-3",
        ),
    ],
}


@flags.model_options(flags.TARGET, flags.RANKS)
@flags.gathered("settings", CaptureSettings, CAPTURE)
def capture(
    options: ModelOptions,
    settings: CaptureSettings,
    data: Annotated[Path, Option(help=DATA_HELP)],
    out: Annotated[Path, Option(help="The folder to write to. Repeat a command to resume.")],
    image_dir: ImageDir = None,
    strict: Strict = False,
) -> None:
    """Store a target's hidden states, for `train --features`."""
    configure_logging(verbose=False)
    next(read_records(data), None)  # so that a mistyped name costs no model load
    from tgi_eagle.train.store import Dataset, capture_into

    with load_leader_target(options) as (target, replicas):
        quiet = replicas.rank > 0
        dataset = Dataset.survey(data, Skips(strict, quiet), image_dir)
        with showing_progress(quiet) as progress:
            capture_into(out, target, dataset, settings, replicas, progress)
    sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
    if not sizes:
        raise SetupError(f"nothing was captured; rows were skipped: {dataset.skips}")
    if not quiet:
        print(f"{out} holds {len(sizes)} answers, in {sum(sizes) / 1e6:,.1f} MB.")
        report_skips(dataset.skips)


def report_skips(skips: Skips) -> None:
    if skips.counts:
        print(f"Rows that were skipped: {skips}.")
