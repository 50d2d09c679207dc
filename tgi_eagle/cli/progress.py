"""Shows how far a long job has come: a bar for each phase on a terminal, else plain lines."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.markup import escape

from tgi_eagle.train.settings import Progress

_LOG_SECONDS = 30


@contextmanager
def showing_progress(quiet: bool = False, announce: bool = False) -> Iterator[Progress]:
    """With `announce`, each phase has a line as it begins. Otherwise a short job has none."""
    console = Console(stderr=True, quiet=quiet, highlight=False)
    with _bars(console) if console.is_terminal else _lines(console, announce) as show:
        yield show


@contextmanager
def _bars(console: Console) -> Iterator[Progress]:
    tasks: dict[str, progress.TaskID] = {}

    def show(phase: str, done: float, remark: str) -> None:
        if phase not in tasks:
            for earlier in tasks.values():
                bars.update(earlier, completed=1)
            tasks[phase] = bars.add_task(phase, total=1)
        bars.update(tasks[phase], completed=done, description=escape(f"{phase}: {remark}"))

    handlers = [
        handler
        for handler in logging.getLogger().handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr
    ]
    columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
    try:
        with progress.Progress(*columns, console=console) as bars:
            for handler in handlers:
                handler.setStream(sys.stderr)  # now Rich's, which writes above the bars
            yield show
    finally:
        for handler in handlers:
            handler.setStream(sys.stderr)


@contextmanager
def _lines(console: Console, announce: bool) -> Iterator[Progress]:
    """A thread writes them, so that they also come during a download or a slow pass."""
    started, ended = time.monotonic(), threading.Event()
    phases: set[str] = set()
    latest = ""

    def write() -> None:
        if latest:
            elapsed = timedelta(seconds=int(time.monotonic() - started))
            console.out(f"[{elapsed}] {latest}")

    def show(phase: str, done: float, remark: str) -> None:
        nonlocal latest
        latest = f"{phase} {done:.0%}: {remark}" if done else f"{phase}: {remark}"
        if announce and phase not in phases:
            phases.add(phase)
            write()

    def keep_writing() -> None:
        while not ended.wait(_LOG_SECONDS):
            write()

    threading.Thread(target=keep_writing, daemon=True).start()
    try:
        yield show
    finally:
        ended.set()
