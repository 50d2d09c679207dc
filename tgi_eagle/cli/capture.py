"""`tgi-eagle capture`: a target's hidden states for a file of chats, to train on later."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.progress import showing_progress
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.settings import MOST_ANSWERS_PER_PROMPT, CaptureSettings

DATA_HELP = "JSONL, JSON or Parquet, with rows of `messages`, `conversations` or `prompt`."


def _data_flag(meaning: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=meaning, rich_help_panel="Data", **options)


ImageDir = Annotated[
    Path | None,
    _data_flag("What image and video paths start from.", show_default="the data's folder"),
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
    check_readable(data)

    from tgi_eagle.train.commands import run_capture

    quiet = is_quiet_rank()
    skips = Skips(strict, quiet)
    files = run_capture(
        options,
        data=data,
        image_dir=image_dir,
        skips=skips,
        settings=settings,
        out=out,
        progress=showing_progress(quiet),
    )
    if not quiet:
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        print(f"{out} holds {len(files)} answers, in {megabytes:,.1f} MB.")
        report_skips(skips)


def check_readable(data: Path) -> None:
    """So that a mistyped name is refused before the seconds that importing torch takes."""
    next(read_records(data), None)


def is_quiet_rank() -> bool:
    """Under torchrun, only the first process reports."""
    return os.getenv("RANK", "0") != "0"


def report_skips(skips: Skips) -> None:
    if skips.counts:
        print(f"Rows that were skipped: {skips}.")
