"""The router over real HTTP and gRPC, in this process, with an engine that the test can hold up."""

import asyncio
import json
import re
import socket
import tempfile
import threading
from contextlib import asynccontextmanager

import grpc
import httpx
import pytest
import torch
import uvicorn

from router_adapter import batcher as batcher_module
from router_adapter.server import create_app
from router_adapter.shard_client import ShardClient
from tests.support.checkpoints import TOKEN
from tests.support.driving import make_engine
from tgi_eagle.shard.server import serving

LONG = {"inputs": "a", "parameters": {"max_new_tokens": 400}}
SHORT = {"inputs": "b", "parameters": {"max_new_tokens": 3}}


@pytest.fixture
def engine(zoo):
    """Takes a step only for each `engine.permits.release()`, until `engine.free` is set."""
    engine = make_engine(zoo.target("gemma3"))
    engine.permits, engine.free, engine.steps = threading.Semaphore(0), False, 0
    step = engine.step

    def held_step(sequences):
        while not (engine.free or engine.permits.acquire(timeout=0.01)):
            pass
        engine.steps += 1
        step(sequences)

    engine.step = held_step
    return engine


@asynccontextmanager
async def router(engine):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(engine, f"{folder}/shard"),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        async with grpc.aio.insecure_channel(f"unix:{folder}/shard-0") as channel:
            batcher = batcher_module.Batcher(ShardClient(channel))
            server = uvicorn.Server(uvicorn.Config(await create_app(batcher), log_level="warning"))
            loop, http = map(asyncio.create_task, (batcher.run(), server.serve([listener])))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                    yield client, batcher
            finally:
                engine.free = server.should_exit = True
                await http
                loop.cancel()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_a_client_that_leaves_is_freed_by_the_next_step(engine, route):
    async def scenario():
        async with router(engine) as (client, batcher):
            request = asyncio.create_task(client.post(route, json=LONG))
            engine.permits.release(2)
            await until(lambda: engine.steps == 2 and engine.pool.free_slots < engine.pool.capacity)
            assert (await client.get("/health")).status_code == 200
            request.cancel()
            await until(lambda: not batcher._running)
            engine.free = True
            await until(lambda: engine.pool.free_slots == engine.pool.capacity)
            assert engine.steps <= 3

    asyncio.run(scenario())


def test_requests_beyond_the_limit_get_429_and_the_admitted_finish(engine, monkeypatch):
    monkeypatch.setattr(batcher_module, "MAX_CONCURRENT_REQUESTS", 3)

    async def scenario():
        async with router(engine) as (client, _):
            sent = [asyncio.create_task(client.post("/generate", json=SHORT)) for _ in range(30)]
            await until(lambda: sum(request.done() for request in sent) == 27)
            engine.free = True
            statuses = sorted(response.status_code for response in await asyncio.gather(*sent))
            assert statuses == [200] * 3 + [429] * 27
            assert (await client.post("/generate", json=SHORT)).status_code == 200

    asyncio.run(scenario())


def test_clients_that_leave_during_slow_checks_cannot_take_the_shards_threads(engine, monkeypatch):
    encode, begun, go_on = engine.target.prompter.encode, [], threading.Event()

    def slow_encode(*arguments):
        begun.append(arguments)
        go_on.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(engine.target.prompter, "encode", slow_encode)

    async def scenario():
        async with router(engine) as (client, batcher):
            for _ in range(20):
                request = asyncio.create_task(client.post("/generate", json=SHORT))
                await until(lambda: batcher._concurrent == 1)
                request.cancel()
                await until(lambda: batcher._concurrent == 0)
            health, checks = await client.get("/health"), len(begun)
            go_on.set()
            assert health.status_code == 200
            assert 0 < checks <= 4

    asyncio.run(scenario())


@pytest.mark.parametrize(("fault", "message"), [("NaN", "not finite"), ("raises", "on fire")])
def test_a_failed_step_reaches_the_client_and_service_goes_on(engine, fault, message):
    def broken_logits(hidden):
        if fault == "raises":
            raise RuntimeError("on fire")
        return torch.full((len(hidden), 8), torch.nan)

    async def scenario():
        async with router(engine) as (client, _):
            engine.free, engine.head.logits = True, broken_logits
            whole = await client.post("/generate", json=SHORT)
            assert (whole.status_code, whole.json()["error_type"]) == (424, "generation")
            assert message in whole.json()["error"]
            streamed = await client.post("/generate_stream", json=SHORT)
            assert json.loads(streamed.text.removeprefix("data: ")) == whole.json()

            del engine.head.logits
            assert (await client.post("/generate", json=SHORT)).status_code == 200
            assert engine.pool.free_slots == engine.pool.capacity

    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_a_character_that_eos_breaks_off_is_not_lost(engine, stream):
    first_byte, _ = engine.target.tokenizer.encode("é", add_special_tokens=False)
    script = iter(torch.eye(len(TOKEN))[[TOKEN["a"], first_byte, TOKEN["<eos>"]], None])
    engine.free, engine.head.logits = True, lambda hidden: next(script)
    body = {"messages": [{"role": "user", "content": "x"}], "temperature": 0, "stream": stream}

    async def scenario():
        async with router(engine) as (client, _):
            return (await client.post("/v1/chat/completions", json=body)).text

    replies = re.findall(r"{.*}", asyncio.run(scenario()))
    choices = [json.loads(reply)["choices"][0] for reply in replies]
    assert "".join(c["delta" if stream else "message"]["content"] for c in choices) == "a\ufffd"
