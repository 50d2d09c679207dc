import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import openai
import psutil

from tgi_eagle.cli.shard import shard_command
from tgi_eagle.wire import eagle_pb2, eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire.transport import CHANNEL_OPTIONS

TGI_EAGLE = str(Path(sys.executable).with_name("tgi-eagle"))
PATIENCE_SECONDS = 600  # a first run downloads its model


def run_command(*arguments, program=TGI_EAGLE, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False, **options
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


class Shard:
    """A client of a shard's socket."""

    def __init__(self, path):
        self.path = path
        channel = grpc.insecure_channel(f"unix:{path}", CHANNEL_OPTIONS)
        self.v3 = generate_pb2_grpc.TextGenerationServiceStub(channel)
        self.eagle = eagle_pb2_grpc.EagleServiceStub(channel)

    def status(self):
        return self.eagle.Status(eagle_pb2.StatusRequest(), wait_for_ready=True, timeout=60)

    def is_idle(self):
        status = self.status()
        return status.free_cache_tokens == status.cache_tokens


@contextmanager
def start_shard(options):
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too long for a socket
        command = [*shard_command(options), "--uds-path", f"{folder}/shard"]
        with running(command, stdin=subprocess.PIPE) as process:
            path = Path(folder, "shard-0")
            wait_until(lambda: path.exists() or process.poll() is not None, PATIENCE_SECONDS)
            assert process.poll() is None
            yield Shard(path)


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    http: httpx.Client
    openai: openai.OpenAI
    shard_process: psutil.Process
    shard: Shard


@contextmanager
def start_server(*flags):
    with tempfile.NamedTemporaryFile("w") as file:
        log = Path(file.name)
        with running([TGI_EAGLE, "serve", "--port", "0", *map(str, flags)], stderr=file) as process:

            def address():
                assert process.poll() is None, log.read_text()
                return re.search(r"http://127.0.0.1:\d+", log.read_text())

            url = wait_until(address, PATIENCE_SECONDS).group()
            (child,) = psutil.Process(process.pid).children()
            with httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
                yield Server(
                    process, log, http, client, child, Shard(Path(f"{child.cmdline()[-1]}-0"))
                )
