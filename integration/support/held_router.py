"""The router over real HTTP and gRPC, in this process, with an engine that a test can hold up."""

import asyncio
import socket
import tempfile
import threading
from contextlib import asynccontextmanager

import grpc
import httpx

from router_adapter.batcher import Batcher
from router_adapter.server import HttpServer
from router_adapter.service import Service
from router_adapter.settings import Settings, TokenLimits
from router_adapter.shard_client import ShardClient
from tests.support.driving import make_engine
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.server import serving


def held_engine(target, **limits):
    """Takes a step only for each `engine.permits.release()`, until `engine.free` is set."""
    engine = make_engine(target, **limits)
    engine.permits, engine.free, engine.steps = threading.Semaphore(0), False, 0
    step = engine.step

    def held_step():
        while not (engine.free or engine.permits.acquire(timeout=0.01)):
            pass
        engine.steps += 1
        return step()

    engine.step = held_step
    return engine


@asynccontextmanager
async def router(engine, max_step_seconds=600, **settings):
    options = ModelOptions("", max_step_seconds=max_step_seconds)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(engine, f"{folder}/shard", options),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        async with grpc.aio.insecure_channel(f"unix:{folder}/shard-0") as channel:
            batcher, shard = Batcher(stream_interval_ms=0), ShardClient(channel)
            await shard.warm_up(
                TokenLimits(max_batch_prefill_tokens=engine.limits.max_prefill_tokens)
            )
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with batcher.attached(shard):
                server = HttpServer(Service(batcher, Settings(**settings)))
                http = asyncio.create_task(server.serve([listener]))
                try:
                    async with httpx.AsyncClient(
                        base_url=url, timeout=60, trust_env=False
                    ) as client:
                        yield client, batcher
                finally:
                    engine.free = server.should_exit = True
                    await http


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
