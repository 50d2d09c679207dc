"""`tgi-eagle export`: a draft for vLLM or SGLang."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from tgi_eagle.cli import flags
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import is_partial
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import ModelOptions


@flags.gathered("options", ModelOptions, {"draft_override": flags.DRAFT["draft_override"]})
def export(
    options: ModelOptions,
    draft: Annotated[str, Argument(help="A draft's folder or Hub id.")],
    layout: Annotated[
        Literal["speculators", "specforge"],
        Option("--format", help="speculators for vLLM, specforge for SGLang (EAGLE-3 only)."),
    ],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    model_id: Annotated[
        str | None, Option(help="Its target.", show_default="the one that the draft names")
    ] = None,
    revision: Annotated[str | None, Option(help="The target's Hub branch, tag or commit.")] = None,
) -> None:
    """Write an EAGLE-3, P-EAGLE, DFlash or DSpark draft in another project's layout."""
    configure_logging(verbose=False)
    if out.is_file():
        raise SetupError(f"{out} is a file, not a folder")
    if out.exists() and not all(map(is_partial, out.iterdir())):
        raise SetupError(f"{out} is not empty; choose another --out")

    from tgi_eagle.train.commands import run_export

    model_id, caveats = run_export(
        options, draft=draft, model_id=model_id, revision=revision, layout=layout, out=out
    )
    print(f"Wrote {out}, for {model_id}.")
    for caveat in caveats:
        print(f"Note: {caveat}.")
