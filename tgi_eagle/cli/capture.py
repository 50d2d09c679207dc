"""`tgi-eagle capture`: a target's hidden states for some chats, to train on later."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.progress import showing_progress
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.settings import (
    MOST_ANSWERS_PER_PROMPT,
    STARTER_ROWS,
    CaptureSettings,
    Progress,
)

DATA_HELP = "JSONL, JSON or Parquet, with rows of `messages`, `conversations` or `prompt`."


def _data_flag(meaning: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=meaning, rich_help_panel="Data", **options)


Data = Annotated[
    Path | None,
    Option(help=f"{DATA_HELP} Or a folder of pictures.", show_default="starter prompts"),
]
StarterRows = Annotated[
    int | None,
    _data_flag(
        "How many prompts to make up, without --data or about a folder's pictures.",
        min=1,
        max=10**7,
        show_default=f"{STARTER_ROWS}, or what --max-minutes has room for",
    ),
]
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
    out: Annotated[Path, Option(help="The folder to write to. Repeat a command to resume.")],
    data: Data = None,
    starter_rows: StarterRows = None,
    image_dir: ImageDir = None,
    strict: Strict = False,
) -> None:
    """Store a target's hidden states, for `train --features`."""
    configure_logging(verbose=False)
    check_data(data, starter_rows, image_dir)
    quiet = is_quiet_rank()
    skips = Skips(strict, quiet)
    with loading(options) as progress:
        from tgi_eagle.train.commands import run_capture

        files = run_capture(
            options,
            data=data,
            rows=starter_rows,
            image_dir=image_dir,
            skips=skips,
            settings=settings,
            out=out,
            progress=progress,
            tell=tell,
        )
    if not quiet:
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        print(f"{out} holds {len(files)} answers, in {megabytes:,.1f} MB.")
        report_skips(skips)


def check_data(data: Path | None, starter_rows: int | None, image_dir: Path | None) -> None:
    """So that a mistyped name is refused before the seconds that importing torch takes."""
    if data is None or data.is_dir():
        if image_dir:
            raise SetupError(
                "--image-dir is for a file of chats; give a folder of pictures as --data"
            )
        return
    next(read_records(data), None)
    if starter_rows:
        raise SetupError("--starter-rows does not apply to a file of chats")


@contextmanager
def loading(options: ModelOptions) -> Iterator[Progress]:
    """Shows progress from before torch is imported."""
    with showing_progress(is_quiet_rank(), announce=True) as progress:
        progress("Loading", 0, options.model_id)
        yield progress


def tell(text: str) -> None:
    if not is_quiet_rank():
        print(text, file=sys.stderr)


def is_quiet_rank() -> bool:
    """Under torchrun, only the first process reports."""
    return os.getenv("RANK", "0") != "0"


def report_skips(skips: Skips) -> None:
    if skips.counts:
        print(f"Rows that were skipped: {skips}.")
