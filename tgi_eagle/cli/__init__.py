"""The `tgi-eagle` command. Only the commands that need torch import it, and only when they run."""

import typer

from tgi_eagle.cli.bench import bench
from tgi_eagle.cli.capture import capture
from tgi_eagle.cli.export import export
from tgi_eagle.cli.generate import generate
from tgi_eagle.cli.process import one_line_errors
from tgi_eagle.cli.serve import serve
from tgi_eagle.cli.train import train
from tgi_eagle.cli.verify import verify

app = typer.Typer(
    help="Answers text and image prompts sooner with an EAGLE-3 draft, without changing a token.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, serve, train, capture, export, verify, bench):
    app.command()(command)


def main() -> None:
    with one_line_errors():
        app()
