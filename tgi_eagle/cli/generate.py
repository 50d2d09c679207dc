"""`tgi-eagle generate`: one streamed answer, or a batch job."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.capture import DATA_HELP
from tgi_eagle.cli.progress import showing_progress
from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.files import read_file
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.generate.batch import run_batch_job
from tgi_eagle.generate.settings import GenerateSettings
from tgi_eagle.generate.single import stream_answer
from tgi_eagle.generate.sources import ChatFile, Item, picture_items
from tgi_eagle.inputs.schema import schema_text
from tgi_eagle.inputs.video_files import read_video_file


def _batch_flag(meaning: str, **options: Any) -> Any:
    return Option(help=meaning, rich_help_panel="Batch job", **options)


@flags.model_options(flags.TARGET, flags.RANKS, flags.DRAFT, flags.TREE, flags.GPU)
def generate(
    options: ModelOptions,
    prompt: Annotated[
        str | None, Argument(help="What to ask; with a folder as --data, about each picture.")
    ] = None,
    image: Annotated[list[Path] | None, Option(help="A picture to ask about; may repeat.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video to ask about; may repeat.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="A JSON schema that answers must follow.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 256,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(min=0, max=2**64 - 1, help="For sampling.")] = None,
    compare: Annotated[
        bool, Option("--compare", help="Answer again without the draft, and compare.")
    ] = False,
    data: Annotated[Path | None, _batch_flag(f"{DATA_HELP} Or a folder of pictures.")] = None,
    out: Annotated[
        Path | None, _batch_flag("A JSONL file for the answers. Repeat a command to resume.")
    ] = None,
    image_dir: Annotated[
        Path | None,
        _batch_flag("What image and video paths start from.", show_default="the data's folder"),
    ] = None,
) -> None:
    """Stream one answer, with the accepted draft tokens in green, or answer all of --data."""
    configure_logging(verbose=False)
    if seed is not None and not temperature:
        raise SetupError("--seed applies to sampling, so it needs a --temperature above 0")
    settings = GenerateSettings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        system=system or None,
        schema=None if schema is None else _read_schema(schema),
    )
    if data is None:
        if out or image_dir:
            raise SetupError("--out and --image-dir are for a batch job, so they need --data")
        if prompt is None:
            raise BadParameter("give a PROMPT, or --data and --out.")
        options = replace(options, max_concurrent_requests=1)
        images, videos = [*map(read_file, image or [])], [*map(read_video_file, video or [])]
        stream_answer(options, settings, prompt, images, videos, compare)
        return
    if image or compare:
        raise SetupError("--image and --compare are for one answer, and do not go with --data")
    if video:
        raise SetupError("--video is for one answer; with --data, name each video in its row")
    if options.num_shard > 1:
        raise SetupError("a batch job runs in one process, so --num-shard must be 1")
    if out is None:
        raise SetupError("--data needs --out, a JSONL file for the answers")
    _run_job(options, settings, _items(data, prompt, image_dir, out), out)


def _read_schema(given: str) -> str:
    if given.lstrip().startswith("{"):
        return schema_text(given)
    try:
        return schema_text(Path(given))
    except RequestError as error:
        raise SetupError(f"{given}: {error}") from error


def _items(data: Path, prompt: str | None, image_dir: Path | None, out: Path) -> Iterable[Item]:
    if not data.exists():
        raise SetupError(f"{data}: No such file or directory")
    if out.exists() and out.samefile(data):
        raise SetupError("--out must not be the same as --data")
    if not data.is_dir():
        if prompt is not None:
            raise SetupError(
                "a PROMPT is for a folder of pictures, since a file's rows hold their own; "
                "give an instruction for all rows as --system, and one picture as --image"
            )
        return ChatFile(data, image_dir)
    if not prompt:
        raise SetupError(f"{data} is a folder, so give a PROMPT to ask about each picture")
    if image_dir:
        raise SetupError("--image-dir is for a file of chats, and --data is a folder")
    return picture_items(data, prompt, out)


def _run_job(
    options: ModelOptions, settings: GenerateSettings, items: Iterable[Item], out: Path
) -> None:
    try:
        with showing_progress() as progress:
            summary = run_batch_job(options, settings, items, out, progress)
    except KeyboardInterrupt:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        raise
    print(summary)
    if len(summary.failures) == len(summary.rows):
        raise Exit(1)
