"""Starts the commands: cold, as a user does, or forked, which is much quicker."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import grpc
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from integration.support.forking import ForkedProcess
from tgi_eagle.wire import eagle_pb2, eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire.transport import CHANNEL_OPTIONS

TGI_EAGLE = str(Path(sys.executable).with_name("tgi-eagle"))
SHARD_PROGRAM = str(Path(sys.executable).with_name("text-generation-server"))
PATIENCE_SECONDS = 600  # a first run downloads its model


def run_command(*arguments, program=TGI_EAGLE, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False, **options
    )


def run_forked(*arguments, program=TGI_EAGLE, ranks=1, **options):
    """As `run_command`. Of several `ranks`, it gives all their output, and the first failure."""
    command = [program, *arguments]
    with (
        tempfile.NamedTemporaryFile("r") as out,
        tempfile.NamedTemporaryFile("r") as err,
        forked_ranks(command, ranks, stdout=out, stderr=err, **options) as processes,
    ):
        codes = [process.wait(PATIENCE_SECONDS) for process in processes]
        code = next((code for code in codes if code), 0)
        return subprocess.CompletedProcess(command, code, out.read(), err.read())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


@contextmanager
def running(command, start=subprocess.Popen, **options):
    with start([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def forked_ranks(command, ranks, env=os.environ, **options):
    """A process for each rank, with the variables that torchrun would give it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = []
        for rank in reversed(range(ranks)):  # so that the first is stopped first
            variables = dict(env)
            if ranks > 1:
                variables |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
                variables["TGI_EAGLE_RENDEZVOUS"] = f"file://{folder}/rendezvous"
                variables["GLOO_SOCKET_IFNAME"] = "lo"
            process = running(command, ForkedProcess, env=variables, **options)
            processes.insert(0, stack.enter_context(process))
        yield processes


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
        return status.free_cache_tokens == status.cache_tokens and not status.requests

    def metric(self, name, **labels):
        exposition = self.eagle.Metrics(eagle_pb2.MetricsRequest()).exposition
        return metric(exposition.decode(), name, **labels)


def metric(exposition, name, **labels):
    """The sum of the samples that have this name and these labels."""
    samples = [s for family in text_string_to_metric_families(exposition) for s in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def start_shard(model, *flags, ranks=1, cold=False, **options):
    """`text-generation-server serve`. Yields its client, with `processes` and the first of them."""
    # Pytest's folders are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [SHARD_PROGRAM, "serve", model, "--uds-path", f"{folder}/shard", *flags]
        if cold:
            processes = [stack.enter_context(running(command, **options))]
        else:
            processes = stack.enter_context(forked_ranks(command, ranks, **options))
        process = processes[0]
        path = Path(folder, "shard-0")
        wait_until(lambda: path.exists() or process.poll() is not None, PATIENCE_SECONDS)
        assert process.poll() is None
        shard = Shard(path)
        shard.process, shard.processes = process, processes
        yield shard


@dataclass
class Server:
    """Our router or TGI's, with its shard."""

    process: subprocess.Popen
    log: Path
    url: str
    http: httpx.Client
    is_ours: bool
    attached: Shard | None = None  # a shard that the router did not start

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def rank_processes(self):
        children = psutil.Process(self.process.pid).children()
        ranks = [child for child in children if "--uds-path" in child.cmdline()]
        return sorted(ranks, key=lambda rank: rank.environ()["RANK"])

    @property
    def shard_process(self):
        if self.attached:
            return psutil.Process(self.attached.process.pid)
        return self.rank_processes[0]

    @property
    def shard(self):
        if self.attached:
            return self.attached
        arguments = self.shard_process.cmdline()
        return Shard(Path(arguments[arguments.index("--uds-path") + 1] + "-0"))

    def metric(self, name, **labels):
        return metric(self.http.get("/metrics").text, name, **labels)

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/health").status_code == 200
        except httpx.ConnectError:
            return False


def http_client(url):
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False)


@contextmanager
def start_server(*flags):
    with tempfile.NamedTemporaryFile("w") as file:
        log = Path(file.name)
        with running([TGI_EAGLE, "serve", "--port", 0, *flags], stderr=file) as process:

            def address():
                assert process.poll() is None, log.read_text()
                return re.search(r"http://127.0.0.1:\d+", log.read_text())

            url = wait_until(address, PATIENCE_SECONDS).group()
            with http_client(url) as http:
                yield Server(process, log, url, http, is_ours=True)


def start_tiny_server(zoo, family, *flags):
    model, draft = zoo.folder(family), zoo.trained_draft(family)
    size = () if "--speculate" in flags else ("--speculate", 4)  # `auto` goes by the clock
    return start_server("--model-id", model, "--draft", draft, *size, *flags)


@contextmanager
def start_attached_server(model, *shard_flags, router_flags=(), ranks=1, **options):
    """A router before a forked shard, for tests that are not about how `serve` runs its shard."""
    address = f"127.0.0.1:{free_port()}"
    shard_flags = (*shard_flags, "--tcp-address", address, "--sharded")
    with (
        start_shard(model, *shard_flags, ranks=ranks, **options) as shard,
        start_server("--shard-address", address, *router_flags) as server,
    ):
        server.attached = shard
        yield server


def start_attached_tiny_server(zoo, family, *router_flags, shard_flags=()):
    shard_flags = ("--draft", zoo.trained_draft(family), "--speculate", 4, *shard_flags)
    return start_attached_server(zoo.folder(family), *shard_flags, router_flags=router_flags)
