"""Sets up the logging of our processes."""

import json
import logging
import os
import sys
from typing import Literal

LogLevel = Literal["debug", "info", "warning", "error"]


def configure_logging(verbose: bool) -> None:
    """Call it before transformers is imported, which reads its settings once."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(levelname)s %(message)s")
    set_log_level("info" if verbose else "warning")


def set_log_level(level: LogLevel) -> None:
    for package in ("tgi_eagle", "router_adapter"):
        logging.getLogger(package).setLevel(level.upper())


def log_as_json() -> None:
    """Sends logs and warnings to standard output, as the lines that TGI's launcher parses."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_LauncherFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)


class _LauncherFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)[-2500:]  # the launcher drops a line that exceeds 32 KiB
        return json.dumps({"text": text, "record": {"level": {"name": record.levelname}}})
