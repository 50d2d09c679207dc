"""Bodies that are huge, many or slow get an answer or a clear refusal, and harm no other."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from integration.support.asking import chat_body, error_message, image_parts
from integration.support.guards import MIB, unharmed
from integration.support.held_router import held_engine, router, until
from router_adapter import admission, connections
from router_adapter.routes import receiving
from tests.support.checkpoints import picture
from tests.support.zoo import data_uri

CHAT = "/v1/chat/completions"
SMALL = {"role": "user", "content": "a"}


def padded_picture_body(size):
    """Decoders stop at a picture's end, so what follows makes it heavy and no slower."""
    return chat_body(image_parts(data_uri(picture(0) + bytes(size * 3 // 4))), max_tokens=2)


def call_with(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def test_bodies_of_very_many_items_are_refused(server):
    cases = [
        (CHAT, {"messages": [1] * 3_000_000}, "limit of 500,000 JSON values"),
        (CHAT, {"messages": [1] * 400_000}, "`messages"),
        (CHAT, {"messages": [SMALL] * 100_000}, "limit of 50,000 JSON objects and arrays"),
        (CHAT, {"messages": [SMALL] * 10_001}, "at most 10000 items"),
        (CHAT, {"messages": [SMALL] * 2_000}, "exceed"),
        (CHAT, chat_body(seed=10**1000), "limit of 400 digits"),
        (CHAT, call_with(json.dumps([[]] * 3_000_000)), "limit of 2,000,000 characters"),
        ("/generate", {"inputs": "![]()" * 300_000}, "images exceed the limit of 64"),
        ("/v1/completions", {"prompt": ["a"] * 400_000}, "--max-client-batch-size"),
        ("/v1/completions", {"prompt": [9] * 400_000}, "--max-input-tokens"),
    ]
    with unharmed(server):
        for route, body, message in cases:
            response = server.http.post(route, content=json.dumps(body))
            assert response.status_code == 422
            assert message in error_message(response)


def test_the_longest_text_is_tokenized(server):
    text = "é" + "a" * 1_999_999
    with unharmed(server, seconds=120, peak_bytes=1536 * MIB):
        tokens = server.http.post("/tokenize", json={"inputs": text}).json()
    assert len(tokens) == 1 + len(text.encode())
    assert (tokens[-1]["text"], tokens[-1]["stop"]) == ("a", len(text.encode()))


def test_many_of_the_largest_bodies_wait_their_turn(server):
    content = json.dumps(padded_picture_body(31 * MIB)).encode()
    with unharmed(server, seconds=120, kept_bytes=400 * MIB), ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda _: server.http.post(CHAT, content=content), range(16)))
    assert [reply.status_code for reply in replies] == [200] * 16


def test_clients_that_stall_in_their_bodies_take_no_place(server):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {31 * MIB}\r\n\r\n".encode()
    with unharmed(server), ExitStack() as stalled:
        for _ in range(160):
            address = ("127.0.0.1", httpx.URL(server.url).port)
            stalled.enter_context(socket.create_connection(address)).sendall(head + b" " * 100_000)
        assert server.http.post(CHAT, json=padded_picture_body(20 * MIB)).status_code == 200


@pytest.fixture
def engine(zoo):
    return held_engine(zoo.target("gemma3"), cache_tokens=512)


def test_large_bodies_wait_for_memory_then_get_429_and_small_ones_pass(engine, monkeypatch):
    monkeypatch.setattr(admission, "MAX_SPOOLED_BYTES", 2 * MIB)
    large, limits = padded_picture_body(900_000), {"payload_limit": MIB, "max_bytes_in_flight": 1}

    async def scenario():
        async with router(engine, **limits) as (client, batcher):

            def admitted():
                return len(batcher.running) + len(batcher.waiting)

            sent = [asyncio.create_task(client.post(CHAT, json=large))]
            await until(lambda: admitted() == 1)
            sent += [asyncio.create_task(client.post(CHAT, json=large)) for _ in range(3)]
            await until(lambda: any(request.done() for request in sent))
            sent.append(asyncio.create_task(client.post(CHAT, json=padded_picture_body(50_000))))
            await until(lambda: admitted() == 2)
            engine.free = True
            return await asyncio.gather(*sent)

    replies = asyncio.run(scenario())
    assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 200, 429]
    (refusal,) = [reply for reply in replies if reply.status_code == 429]
    assert ("waiting bodies" in refusal.text, refusal.headers["Retry-After"]) == (True, "1")


def test_bodies_that_swell_when_parsed_keep_nobody_out(engine, monkeypatch):
    monkeypatch.setattr(receiving, "MAX_WAIT_SECONDS", 3)
    swelling = chat_body(max_tokens=2, stop_token_ids=[5] * 8000)  # 24 KB, and then 1 MB

    async def scenario():
        async with router(engine, payload_limit=MIB, max_bytes_in_flight=1) as (client, batcher):
            sent = [asyncio.create_task(client.post(CHAT, json=swelling)) for _ in range(2)]
            await until(lambda: batcher.running)
            sent.append(asyncio.create_task(client.post(CHAT, json=padded_picture_body(50_000))))
            await until(lambda: len(batcher.running) + len(batcher.waiting) == 2)
            await until(lambda: any(request.done() for request in sent))
            engine.free = True
            replies = await asyncio.gather(*sent)
            return [*replies, await client.post(CHAT, json=chat_body(stop_token_ids=[5] * 20_000))]

    *swollen, small, too_heavy = (reply.status_code for reply in asyncio.run(scenario()))
    assert (sorted(swollen), small, too_heavy) == ([200, 429], 200, 413)


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /gen", b"GET /info HTTP/1.1\r\nHost: x\r\n\r\nGET /in"],
    ids=["nothing", "half a header", "half a second header"],
)
def test_a_connection_that_sends_no_whole_header_is_closed(engine, monkeypatch, sent):
    monkeypatch.setattr(connections, "MAX_HEADER_SECONDS", 0.5)

    async def scenario():
        async with router(engine) as (client, batcher):
            slow = asyncio.create_task(client.post(CHAT, json=chat_body(max_tokens=2)))
            await until(lambda: batcher.running)
            reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
            writer.write(sent)
            received = await asyncio.wait_for(reader.read(), 60)
            writer.close()
            assert received.count(b"200 OK") == sent.count(b"\r\n\r\n")
            engine.free = True
            assert (await slow).status_code == 200  # a request that merely takes long goes on

    asyncio.run(scenario())
