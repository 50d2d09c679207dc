"""Defaults that depend on the device, and the batch sizes that each command asks graphs for."""

import asyncio
import sys
import tempfile

import grpc
import pytest
from typer.testing import CliRunner

from router_adapter.batcher import Batcher
from router_adapter.jobs import Job
from router_adapter.settings import TokenLimits
from router_adapter.shard_client import ShardClient
from tests.support.driving import make_engine
from tgi_eagle import api
from tgi_eagle.cli import app, text_generation_server
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.generate_service import GenerateService
from tgi_eagle.shard.server import serving


@pytest.mark.parametrize(
    ("device", "given", "seconds"),
    [("cpu", None, 0.1), ("cuda", None, 0), ("cuda", 30, 0.03), ("cpu", 0, 0)],
)
def test_steps_are_sent_together_only_from_a_cpu(zoo, monkeypatch, device, given, seconds):
    own_info, own_decode, bursts = GenerateService.Info, ShardClient.decode, set()

    def info(*arguments):
        response = own_info(*arguments)
        response.device_type = device
        return response

    def decode(client, batch, burst_seconds):
        bursts.add(burst_seconds)
        return own_decode(client, batch, burst_seconds)

    async def answer(address):
        async with grpc.aio.insecure_channel(address) as channel:
            batcher, shard = Batcher(stream_interval_ms=given), ShardClient(channel)
            await shard.warm_up(TokenLimits())
            with batcher.attached(shard):
                async for _ in batcher.generate(Job(["Hello"], max_new_tokens=4, ignore_eos=True)):
                    pass

    monkeypatch.setattr(GenerateService, "Info", info)
    monkeypatch.setattr(ShardClient, "decode", decode)
    engine = make_engine(zoo.target("llama"))
    with tempfile.TemporaryDirectory() as folder, serving(engine, f"{folder}/s", ModelOptions()):
        asyncio.run(answer(f"unix:{folder}/s-0"))
    assert bursts == {seconds}


class StartedError(Exception):
    """Carries the options that a shard or an engine would have had."""


def start(options, *_):
    raise StartedError(options)


LAUNCHER = "shard model --otlp-service-name router"


@pytest.mark.parametrize(
    ("command", "variables", "largest"),
    [
        ("serve --port 0", {}, 128),
        ("serve --port 0 --max-concurrent-requests 200", {}, 200),
        ("serve --port 0 --max-batch-size 20", {}, 20),
        ("serve --port 0 --cuda-graphs 3,1", {}, 3),
        ("serve --port 0 --cuda-graphs 0", {}, 0),
        ("generate Hello", {}, 1),
        ("generate Hello --cuda-graphs 0", {}, 0),
        ("shard model", {}, 128),
        ("shard model", {"MAX_CONCURRENT_REQUESTS": "48"}, 48),
        (LAUNCHER, {"CUDA_GRAPHS": "1,2,4,8,16,32"}, 32),
        (LAUNCHER, {}, 0),  # what it makes of `--cuda-graphs 0`
    ],
    ids=str,
)
def test_graphs_reach_the_largest_batch_of_a_command(monkeypatch, command, variables, largest):
    serve = sys.modules["tgi_eagle.cli.serve"]
    for name in ("configure_logging", "set_log_level", "unmap_large_blocks"):  # for a whole process
        monkeypatch.setattr(serve, name, lambda *_, **__: None)
    monkeypatch.setattr(text_generation_server, "_prepare", lambda *_: None)
    monkeypatch.setattr(serve, "shard_program", start)
    monkeypatch.setattr(sys.modules["tgi_eagle.cli.generate"], "stream_answer", start)
    monkeypatch.setattr(text_generation_server, "run_shard", start)
    program = text_generation_server.app if command.startswith("shard") else app
    result = CliRunner().invoke(program, command.replace("shard", "serve"), env=variables)
    (options,) = result.exception.args
    assert max(options.graph_sizes, default=0) == largest


@pytest.mark.parametrize(
    ("arguments", "largest"),
    [({}, 64), ({"max_batch_size": 100}, 100), ({"cuda_graphs": [1]}, 1), ({"cuda_graphs": []}, 0)],
    ids=str,
)
def test_graphs_reach_the_batch_of_the_python_api(monkeypatch, arguments, largest):
    monkeypatch.setattr(api.model, "load_engine", start)
    with pytest.raises(StartedError) as started:
        api.load("model", **arguments)
    assert max(started.value.args[0].graph_sizes, default=0) == largest
    with pytest.raises(api.SetupError, match="`cuda_graphs` must be a list"):
        api.load("model", cuda_graphs="1,2")
