"""2,000 mixed requests against a small cache, a third of them cancelled."""

import asyncio
import json
import random

import httpx
import psutil

from integration.support.asking import ANIMAL, expected_text
from integration.support.processes import start_tiny_server, wait_until
from tests.support.checkpoints import chat_parts
from tests.support.zoo import openai_messages

FAMILY = "qwen2_5_vl"
CLIENTS = 16
ROUTE = "/v1/chat/completions"
LONG = {"max_tokens": 200}  # for clients that leave


def plain_answer(server, body):
    reply = server.http.post(ROUTE, json=body | {"speculate": 0}).json()
    return reply["choices"][0]["message"]["content"]


def make_cases(zoo, server):
    """Greedy answers come from transformers; the rest from plain decoding, alone."""
    oracle, cases = zoo.oracle(FAMILY), []
    for number in range(40):
        parts, tokens = chat_parts(number % 3, number % 7), 2 + number % 11
        options = [
            {"temperature": 0},
            {"temperature": 0},
            {"seed": number, "top_p": 0.9, "presence_penalty": 1},
            {"seed": number, "response_format": {"type": "json", "value": ANIMAL}},
        ][number % 4]
        body = {"messages": openai_messages(parts), "max_tokens": tokens, **options}
        if "seed" in options:
            expected = plain_answer(server, body)
        else:
            expected = expected_text(oracle, parts, tokens)
        # The engine runs ahead, so a first event may hold more than the short answer.
        long_answer = plain_answer(server, body | LONG)
        assert long_answer.startswith(expected.rstrip("\ufffd"))
        cases.append((body, expected, long_answer))
    return cases


async def ask(client, rng, body, expected, long_answer):
    """Returns whether it left before the end."""
    fate = rng.choice(["whole", "whole", "stream", "stream", "leaves early", "leaves midway"])
    if fate == "whole":
        reply = (await client.post(ROUTE, json=body)).json()
        assert reply["choices"][0]["message"]["content"] == expected
        return False
    body = body | {"stream": True} | ({} if fate == "stream" else LONG)
    text = ""
    async with client.stream("POST", ROUTE, json=body) as response:
        assert response.status_code == 200
        if fate == "leaves early":
            return True
        async for line in response.aiter_lines():
            if line.endswith("}"):
                text += json.loads(line.removeprefix("data: "))["choices"][0]["delta"]["content"]
                if fate == "leaves midway":
                    assert long_answer.startswith(text)
                    return True
    assert text == expected
    return False


async def soak(server, cases, seeds):
    seeds, left = iter(seeds), []

    async def run_client():
        async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as client:
            for rng in map(random.Random, seeds):
                left.append(await ask(client, rng, *rng.choice(cases)))

    await asyncio.gather(*(run_client() for _ in range(CLIENTS)))
    return sum(left)


def test_no_wrong_answer_flat_memory_and_every_page_returned(zoo):
    with start_tiny_server(zoo, FAMILY, "--max-batch-total-tokens", 1024) as server:
        cases = make_cases(zoo, server)
        processes = [psutil.Process(server.process.pid), server.shard_process]
        cancelled = asyncio.run(soak(server, cases, range(500)))
        warm = [(process.memory_info().rss, process.num_threads()) for process in processes]
        cancelled += asyncio.run(soak(server, cases, range(500, 2000)))

        assert 600 < cancelled < 730
        wait_until(server.shard.is_idle)
        for process, (memory, threads) in zip(processes, warm, strict=True):
            assert process.memory_info().rss - memory < 10e6
            assert process.num_threads() <= threads + 8
        assert server.metric("tgi_queue_size") == server.metric("tgi_batch_current_size") == 0
        ended = server.metric("tgi_request_success") + server.metric("tgi_request_failure")
        assert ended == server.metric("tgi_request_count") == 2000 + len(cases) + len(cases) // 2
        assert server.metric("tgi_eagle_draft_failures_total") == 0
        assert server.metric("tgi_eagle_depth_accepted_total") > 500
        assert "Traceback" not in server.log.read_text()
