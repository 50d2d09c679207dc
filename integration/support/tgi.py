"""Runs our shard behind TGI's own launcher and router, if they are installed."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from integration.support.processes import (
    PATIENCE_SECONDS,
    SHARD_PROGRAM,
    Server,
    http_client,
    running,
    wait_until,
)

_MISSING = [
    p for p in ("text-generation-launcher", "text-generation-router") if not shutil.which(p)
]
needs_tgi = pytest.mark.skipif(bool(_MISSING), reason=f"not on PATH: {', '.join(_MISSING)}")


def private_flags():
    """By default TGI listens on every address, and reports its usage."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    flags = ["--hostname", "127.0.0.1", "--port", port, "--prometheus-port", metrics_port]
    return f"http://127.0.0.1:{port}", [*flags, "--usage-stats", "off"]


@contextmanager
def start_program(command, **variables):
    url, flags = private_flags()
    path = os.pathsep.join([str(Path(SHARD_PROGRAM).parent), os.environ["PATH"]])
    # The router embeds Python, and loads its tokenizer with transformers.
    env = os.environ | {"PATH": path, "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {name: str(value) for name, value in variables.items()}
    with tempfile.TemporaryDirectory() as folder, http_client(url) as http:
        log = Path(folder, "log")
        options = {"cwd": folder, "env": env, "stderr": subprocess.STDOUT}
        with log.open("w") as file, running([*command, *flags], stdout=file, **options) as process:
            server = Server(process, log, url, http, is_ours=False)
            wait_until(server.is_healthy, PATIENCE_SECONDS)
            try:
                yield server
            finally:
                print(log.read_text())  # which pytest shows if the test has failed


@contextmanager
def start_launcher(model, draft, *flags, **variables):
    with tempfile.TemporaryDirectory() as folder:
        command = ["text-generation-launcher", "--model-id", model, *flags]
        command += ["--shard-uds-path", f"{folder}/shard", "--speculate", 4]
        with start_program(command, TGI_EAGLE_DRAFT=draft, **variables) as server:
            yield server
