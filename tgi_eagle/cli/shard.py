"""The shard process that the router launches. It is not a command for users."""

import argparse
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict

from tgi_eagle.cli.process import configure_logging, one_line_errors
from tgi_eagle.core.options import ModelOptions


def shard_command(options: ModelOptions, verbose: bool = False) -> list[str]:
    entry = "from tgi_eagle.cli.shard import main; main()"
    return [sys.executable, "-P", "-c", entry, json.dumps(asdict(options)), *["-v"] * verbose]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("options", type=lambda text: ModelOptions(**json.loads(text)))
    parser.add_argument("--uds-path", required=True)
    parser.add_argument("-v", dest="verbose", action="store_true")
    arguments = parser.parse_args()
    configure_logging(arguments.verbose)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from tgi_eagle.engine.loading import load_engine
    from tgi_eagle.shard.server import serving

    with one_line_errors():
        engine = load_engine(arguments.options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), serving(engine, arguments.uds_path):
            threading.Event().wait()


def _end_with_parent() -> None:
    """Standard input closes however the router ends, even by SIGKILL."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
