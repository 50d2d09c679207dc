"""Shows how far a long job has come: a bar for each phase on a terminal, else a line a minute."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from tgi_eagle.train.settings import Progress

_LOG_SECONDS = 60


@contextmanager
def showing_progress(quiet: bool = False) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=quiet, highlight=False)
    tasks: dict[str, progress.TaskID] = {}
    logged = time.monotonic()

    def show(phase: str, done: float, remark: str) -> None:
        nonlocal logged
        if phase not in tasks:
            tasks[phase] = bars.add_task(phase, total=1)
        bars.update(tasks[phase], completed=done, description=f"{phase}: {remark}")
        if bars.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            console.print(f"{phase} {done:.0%}: {remark}")

    with progress.Progress(console=console, disable=not console.is_terminal) as bars:
        yield show
