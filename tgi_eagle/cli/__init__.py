"""The `tgi-eagle` command. Only the commands that need torch import it, and only when they run."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from router_adapter.errors import RouterError, ShardExitedError
from tgi_eagle.cli.bench import bench
from tgi_eagle.cli.capture import capture
from tgi_eagle.cli.export import export
from tgi_eagle.cli.generate import generate
from tgi_eagle.cli.serve import serve
from tgi_eagle.cli.train import train
from tgi_eagle.cli.verify import verify
from tgi_eagle.core.errors import one_line_errors

app = typer.Typer(
    help="Answers text and image prompts sooner with a draft, without changing a token.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, serve, train, capture, export, verify, bench):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tgi-eagle {version('tgi-eagle')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    with one_line_errors(RouterError):
        try:
            app()
        except ShardExitedError as error:
            if not error.explained:
                raise
            sys.exit(1)
