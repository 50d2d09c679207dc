"""`tgi-eagle verify`: are the answers those of transformers, and is the draft read rightly?"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.capture import DATA_HELP
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.dataset.rows import read_rows


@flags.model_options(flags.TARGET, flags.DRAFT, flags.TREE, flags.GPU)
def verify(
    options: ModelOptions,
    data: Annotated[
        Path | None, Option(help=DATA_HELP, show_default="held-out pictures, or text prompts")
    ] = None,
    limit: Annotated[int, Option(min=1, help="Use only the first rows.")] = 16,
    max_new_tokens: Annotated[int, Option(min=1)] = 64,
    readings: Annotated[
        bool | None,
        Option(help="Try other readings of the draft.", show_default="for a foreign draft"),
    ] = None,
) -> None:
    """Check greedy answers against transformers, and diagnose the draft."""
    configure_logging(verbose=False)
    rows = read_rows(data, limit) if data else None
    options = replace(options, max_concurrent_requests=1)  # it answers one row at a time

    from tgi_eagle.verify.command import run_verification

    is_right = run_verification(
        options, rows=rows, limit=limit, max_new_tokens=max_new_tokens, try_variants=readings
    )
    if not is_right:
        raise Exit(1)
