"""Load, cancellation and failing steps, with an engine that the test can hold up."""

import asyncio
import json
import re
import threading
from functools import partial

import pytest
import torch

from integration.support.asking import chat_body
from integration.support.held_router import held_engine, router, until
from router_adapter import batcher as batcher_module
from router_adapter.errors import ClientLeftError
from router_adapter.jobs import Job
from router_adapter.routes import receiving, streams
from router_adapter.service import Service
from router_adapter.settings import Settings
from router_adapter.ticket import Ticket
from tests.support.checkpoints import TOKEN
from tgi_eagle.shard.engine_loop import MAX_STEPS_AHEAD

LONG = {"inputs": "a", "parameters": {"max_new_tokens": 400}}
SHORT = {"inputs": "b", "parameters": {"max_new_tokens": 3}}
ENDLESS = Job(prompt=["a"], max_new_tokens=400, ignore_eos=True)


@pytest.fixture
def engine(zoo):
    return held_engine(zoo.target("gemma3"), cache_tokens=512, max_prefill_tokens=32)


def is_idle(engine):
    return engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity


@pytest.mark.parametrize("inputs", ["a", "a" * 300], ids=["decoding", "prefilling"])
@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_a_client_that_leaves_is_freed_within_a_few_steps(engine, route, inputs):
    async def scenario():
        async with router(engine) as (client, batcher):
            request = asyncio.create_task(
                client.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 200}})
            )
            engine.permits.release(2)
            await until(lambda: engine.steps == 2 and not is_idle(engine))
            assert (await client.get("/health")).status_code == 200
            request.cancel()
            await until(lambda: not batcher.running)
            engine.free = True
            await until(lambda: is_idle(engine))
            assert engine.steps <= 3 + MAX_STEPS_AHEAD

    asyncio.run(scenario())


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_requests_queue_while_the_cache_is_spoken_for_and_may_leave_the_queue(engine, route):
    async def scenario():
        async with router(engine) as (client, batcher):
            requests = []
            for count in (1, 2, 3):
                requests.append(asyncio.create_task(client.post(route, json=LONG)))
                await until(lambda n=count: len(batcher.running) + len(batcher.waiting) == n)
            engine.permits.release(2)
            await until(lambda: engine.steps == 2)
            assert "tgi_queue_size 2" in (await client.get("/metrics")).text
            requests.pop(1).cancel()
            await until(lambda: len(batcher.waiting) == 1)
            engine.free = True
            first, last = await asyncio.gather(*requests)
            assert (first.status_code, first.text) == (200, last.text)
            assert engine.statistics.prompt_tokens == 2 * 2

    asyncio.run(scenario())


def test_ten_times_the_limit_gets_429_at_once_and_the_admitted_finish(engine):
    async def scenario():
        async with router(engine, max_concurrent_requests=3) as (client, _):
            sent = [asyncio.create_task(client.post("/generate", json=SHORT)) for _ in range(30)]
            await until(lambda: sum(request.done() for request in sent) == 27)
            refusal = next(request.result().json() for request in sent if request.done())
            assert "--max-concurrent-requests" in refusal["error"]
            assert (await client.get("/health")).status_code == 200
            engine.free = True
            statuses = sorted(response.status_code for response in await asyncio.gather(*sent))
            assert statuses == [200] * 3 + [429] * 27
            assert (await client.post("/generate", json=SHORT)).status_code == 200

    asyncio.run(scenario())


def test_a_body_that_never_arrives_gives_its_place_up(engine, monkeypatch):
    monkeypatch.setattr(receiving, "MAX_BODY_SECONDS", 0.1)

    async def scenario():
        async with router(engine) as (client, _):
            reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
            writer.write(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            assert b" 408 " in await reader.readline()
            writer.close()

    asyncio.run(scenario())


def test_a_reader_that_falls_far_behind_is_cut_off(engine, monkeypatch):
    monkeypatch.setattr(batcher_module, "MAX_UNREAD_UPDATES", 5)

    async def scenario():
        async with router(engine) as (_, batcher):
            updates, engine.free = batcher.generate(ENDLESS), True
            await anext(updates)
            await until(lambda: engine.steps and is_idle(engine))
            with pytest.raises(ClientLeftError, match="5 events behind"):
                async for _ in updates:
                    pass
            assert 6 <= engine.steps <= 6 + MAX_STEPS_AHEAD

    asyncio.run(scenario())


def test_a_stream_whose_socket_stays_full_is_dropped(engine, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BLOCKED_SECONDS", 0.1)

    async def never(*_):
        await asyncio.Event().wait()

    async def scenario():
        async with router(engine) as (_, batcher):
            layout = streams.EventFormat(lambda update: [{}], str)
            service = Service(batcher, Settings())
            stream = await streams.event_stream(service, Ticket("/"), [ENDLESS], layout)
            with pytest.raises(ClientLeftError, match="stopped reading"):
                await asyncio.wait_for(stream({}, never, never), 60)
            assert not (batcher.waiting or batcher.running)

    asyncio.run(scenario())


def test_slow_preprocessing_stalls_no_stream_even_if_its_clients_leave(engine, monkeypatch):
    encode, begun, go_on = engine.target.input_processor.encode, [], threading.Event()

    def slow_encode(*arguments):
        begun.append(arguments)
        go_on.wait(60)
        return encode(*arguments)

    async def scenario():
        async with router(engine) as (client, batcher):
            running = asyncio.create_task(client.post("/generate", json=SHORT))
            engine.permits.release()
            await until(lambda: engine.steps)
            monkeypatch.setattr(engine.target.input_processor, "encode", slow_encode)
            received = batcher.metrics.requests._value.get
            for number in range(2, 42):
                request = asyncio.create_task(client.post("/generate", json=SHORT))
                await until(lambda n=number: received() == n and begun)
                request.cancel()
            engine.free = True
            statuses = [(await running).status_code, (await client.get("/health")).status_code]
            checks = len(begun)
            go_on.set()
            assert statuses == [200, 200]
            assert 0 < checks <= 4

    asyncio.run(scenario())


def test_answers_with_a_grammar_wait_for_each_other_and_others_pass(engine, monkeypatch):
    monkeypatch.setattr(batcher_module, "MAX_RUNNING_GRAMMARS", 2)
    digits = chat_body(n=5, max_tokens=3, response_format={"type": "regex", "value": "[0-9]{3}"})

    async def scenario():
        async with router(engine) as (client, batcher):
            sent = [asyncio.create_task(client.post("/v1/chat/completions", json=digits))]
            await until(lambda: batcher.running)
            sent.append(asyncio.create_task(client.post("/generate", json=SHORT)))
            await until(lambda: len(batcher.waiting) == 4)
            engine.permits.release()
            await until(lambda: (len(batcher.running), len(batcher.waiting)) == (3, 3))
            engine.free = True
            return (await asyncio.gather(*sent))[0].json()["choices"]

    assert [choice["message"]["content"].isdecimal() for choice in asyncio.run(scenario())] == [
        True
    ] * 5


def test_an_older_shard_is_not_sent_what_it_would_ignore(engine, monkeypatch):
    monkeypatch.setattr("tgi_eagle.shard.eagle_service.REVISION", 0)
    engine.free = True

    async def scenario():
        async with router(engine) as (client, _):
            ask = partial(client.post, "/v1/chat/completions")
            assert (await ask(json=chat_body(max_tokens=2, top_k=3))).status_code == 200
            assert "`min_p` needs a newer shard" in (await ask(json=chat_body(min_p=0.1))).text

    asyncio.run(scenario())


def test_health_fails_while_a_step_is_stuck(engine):
    async def scenario():
        async with router(engine, max_step_seconds=0.2) as (client, _):
            request = asyncio.create_task(client.post("/generate", json=SHORT))
            async with asyncio.timeout(60):
                while (await client.get("/health")).status_code != 503:
                    await asyncio.sleep(0.05)
            engine.free = True
            await request
            assert (await client.get("/health")).status_code == 200

    asyncio.run(scenario())


def test_a_template_that_rejects_a_chat_is_named(engine, monkeypatch):
    template = "{{ raise_exception('roles must alternate') }}"
    monkeypatch.setattr(engine.target.input_processor.template, "_source", template)

    async def scenario():
        async with router(engine) as (client, _):
            return (await client.post("/v1/chat/completions", json=chat_body())).json()

    message = "the chat template failed: roles must alternate"
    error = {"message": message, "type": "template_error", "http_status_code": 422}
    assert asyncio.run(scenario()) == {"error": error, "error_type": "template_error"}


@pytest.mark.parametrize(("fault", "message"), [("NaN", "not finite"), ("raises", "on fire")])
def test_a_failed_step_reaches_the_client_and_service_goes_on(engine, monkeypatch, fault, message):
    def broken_logits(hidden):
        if fault == "raises":
            raise RuntimeError("on fire")
        return torch.full((len(hidden), 8), torch.nan)

    async def scenario():
        async with router(engine) as (client, _):
            engine.free = True
            monkeypatch.setattr(engine.target.decoder._stack, "logits", broken_logits)
            whole = await client.post("/generate", json=SHORT)
            assert (whole.status_code, whole.json()["error_type"]) == (424, "generation")
            assert message in whole.json()["error"]
            streamed = await client.post("/generate_stream", json=SHORT)
            assert json.loads(streamed.text.removeprefix("data: ")) == whole.json()

            monkeypatch.undo()
            assert (await client.post("/generate", json=SHORT)).status_code == 200
            assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity

    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_a_character_that_eos_breaks_off_is_not_lost(engine, monkeypatch, stream):
    first_byte, _ = engine.target.tokenizer.encode("é", add_special_tokens=False)
    script = iter(torch.eye(len(TOKEN))[[TOKEN["a"], first_byte, TOKEN["<eos>"]], None])
    engine.free = True
    monkeypatch.setattr(engine.target.decoder._stack, "logits", lambda hidden: next(script))
    body = {"messages": [{"role": "user", "content": "x"}], "temperature": 0, "stream": stream}

    async def scenario():
        async with router(engine) as (client, _):
            return (await client.post("/v1/chat/completions", json=body)).text

    replies = re.findall(r"{.*}", asyncio.run(scenario()))
    choices = [json.loads(reply)["choices"][0] for reply in replies]
    assert "".join(c["delta" if stream else "message"]["content"] for c in choices) == "a\ufffd"
