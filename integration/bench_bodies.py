"""Measures what hostile bodies cost the router: the delay of `/health`, and its memory.

python -m integration.bench_bodies [FLAGS OF serve]
"""

import http.client
import io
import json
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
from PIL import Image

from integration.support.asking import chat_body, image_parts
from integration.support.guards import MIB, is_resting
from integration.support.processes import start_server, wait_until
from router_adapter.settings import USUAL_BYTES, Settings
from tests.support.checkpoints import picture
from tests.support.zoo import data_uri

CHAT = "/v1/chat/completions"
LARGEST = USUAL_BYTES.payload - 4096
MANY = Settings.max_concurrent_requests
SMALL = {"role": "user", "content": "a"}


def cases():
    """A name, how many clients send it at once, a route and a body."""
    padded = data_uri(picture(0) + bytes(LARGEST * 3 // 4 - len(picture(0))))
    heavy, wide = chat_body(image_parts(padded), max_tokens=1), "😀" + "a" * LARGEST
    yield "A picture in the largest body", MANY, CHAT, heavy
    yield "The same, with `n` at 8", 8, CHAT, heavy | {"n": 8}
    yield "The largest text, with one emoji", MANY, CHAT, chat_body(wide)
    yield "The same in a field that is kept", MANY, CHAT, chat_body(user=wide, max_tokens=1)
    yield "16 million escapes", MANY, CHAT, chat_body("\n" * (LARGEST // 2))
    yield "3 million numbers as messages", MANY, CHAT, {"messages": [1] * 3_000_000}
    yield "100,000 messages", MANY, CHAT, {"messages": [SMALL] * 100_000}
    yield "10,000 messages", 16, CHAT, {"messages": [SMALL] * 10_000}
    yield "900 messages", MANY, CHAT, {"messages": [SMALL] * 900, "max_tokens": 10**6}
    unknown = dict.fromkeys(map(str, range(490_000)), 0)
    yield "490,000 unknown fields", 16, CHAT, chat_body(max_tokens=1) | unknown
    yield "490,000 token ids", 16, "/v1/completions", {"prompt": [9] * 490_000}
    yield "`/tokenize` of 2 million characters", 4, "/tokenize", {"inputs": "1" * 2_000_000}
    Image.new("RGB", (8300, 8300), "red").save(webp := io.BytesIO(), "WebP", method=0)
    photo = chat_body(image_parts(data_uri(webp.getvalue())), max_tokens=1)
    yield "A WebP picture of 69 million pixels", 4, CHAT, photo
    scoring = {"prompt": [[9] * 2000] * 4, "echo": True, "logprobs": 20, "max_tokens": 0}
    yield "20 top tokens for 8,000 of prompts", 1, "/v1/completions", scoring


def ask(port, method, route, content=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, route, content)
        response = connection.getresponse()
        while response.read(MIB):
            pass
        return response.status
    finally:
        connection.close()


def watch(server, load):
    """Runs `load`. Returns its result, the longest `/health` in seconds, and the peak memory."""
    port, router = httpx.URL(server.url).port, psutil.Process(server.process.pid)
    is_over = threading.Event()

    def longest_health():
        longest = 0.0
        while not is_over.wait(0.02):
            started = time.monotonic()
            assert ask(port, "GET", "/health") == 200
            longest = max(longest, time.monotonic() - started)
        return longest

    def peak_memory():
        peak = 0
        while not is_over.wait(0.005):
            peak = max(peak, router.memory_info().rss)
        return peak

    with ThreadPoolExecutor(2) as threads:
        health, memory = threads.submit(longest_health), threads.submit(peak_memory)
        try:
            result = load()
        finally:
            is_over.set()
    return result, health.result(), memory.result()


def flood(server, clients, route, content):
    port = httpx.URL(server.url).port
    with ThreadPoolExecutor(clients) as threads:
        sent = [threads.submit(ask, port, "POST", route, content) for _ in range(clients)]
    statuses = Counter(request.result() for request in sent)
    return ", ".join(f"{status} ({count})" for status, count in sorted(statuses.items()))


def main():
    print("| Body | Clients | Statuses | Longest `/health`, s | Router's peak, MB | Over idle |")
    print("| --- | --: | --- | --: | --: | --: |")
    with start_server(*sys.argv[1:]) as server:
        _, seconds, idle = watch(server, lambda: time.sleep(3))
        print(f"| None | 0 | | {seconds:.2f} | {idle / 1e6:.0f} | 1.0 |", flush=True)
        for name, clients, route, body in cases():
            content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
            statuses, seconds, peak = watch(server, partial(flood, server, clients, route, content))
            figures = f"{seconds:.2f} | {peak / 1e6:.0f} | {peak / idle:.1f}"
            print(f"| {name} | {clients} | {statuses} | {figures} |", flush=True)
            wait_until(lambda: is_resting(server))


if __name__ == "__main__":
    main()
