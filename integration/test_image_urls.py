"""Fetching images, from two mocks on loopback: one that the operator allows, and one not."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address, ip_network

import pytest

from integration.support.asking import chat, chat_body, error_message, expected_text, image_parts
from integration.support.held_router import held_engine, router, until
from integration.support.processes import start_attached_tiny_server, wait_until
from router_adapter.media import is_public
from tests.support.checkpoints import picture


class Handler(BaseHTTPRequestHandler):
    def setup(self):
        self.server.connections += 1
        super().setup()

    def do_GET(self):
        route, _, argument = self.path[1:].partition("/")
        self.server.hosts.append(self.headers["Host"])
        if route == "stall":
            self.server.released.wait(60)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", argument if route == "to" else "/loop")
        self.send_header("Content-Type", "text/html")  # whatever it is
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(picture(7, kind=argument if route == "picture" else "PNG"))
            while route == "endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *arguments):
        pass


@contextmanager
def mock(host):
    with ThreadingHTTPServer((host, 0), Handler) as site:
        site.connections, site.hosts, site.released = 0, [], threading.Event()
        site.url = f"http://{host}:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            yield site
        finally:
            site.released.set()
            site.shutdown()


@pytest.fixture
def allowed():
    with mock("127.0.0.1") as site:
        yield site


@pytest.fixture
def forbidden():
    with mock("127.0.0.2") as site:
        yield site


@pytest.fixture(scope="module")
def fetching(zoo):
    flags = ("--allow-image-network", "127.0.0.1/32", "--image-fetch-seconds", 4)
    with start_attached_tiny_server(zoo, "gemma3", *flags) as server:
        yield server


def ask(server, *urls):
    body = chat_body(image_parts(*urls), max_tokens=24, temperature=0)
    return server.http.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_each_format_is_fetched_also_after_a_redirect(fetching, allowed, kind):
    expected = chat(fetching, [picture(7, kind=kind)]).choices[0].message.content
    reply = ask(fetching, f"{allowed.url}/to//picture/{kind}").json()
    assert reply["choices"][0]["message"]["content"] == expected


def test_fetched_images_count_as_bytes_in_flight(zoo, allowed):
    engine = held_engine(zoo.target("gemma3"))
    limits = {"payload_limit": len(picture(7)), "max_bytes_in_flight": 2 * len(picture(7))}
    body = chat_body(image_parts(f"{allowed.url}/picture/PNG"), max_tokens=2)

    async def scenario():
        async with router(engine, allow_image_network=[ip_network("127.0.0.1")], **limits) as (
            client,
            batcher,
        ):
            ask = partial(client.post, "/v1/chat/completions", json=body)
            held = [asyncio.create_task(ask()) for _ in range(2)]
            await until(lambda: len(batcher.running) + len(batcher.waiting) == 2)
            refusal = await ask()
            assert (refusal.status_code, "--max-bytes-in-flight" in refusal.text) == (429, True)
            engine.free = True
            assert [r.status_code for r in (*await asyncio.gather(*held), await ask())] == [200] * 3

    asyncio.run(scenario())


def test_a_url_in_tgis_markdown_and_with_a_host_name(zoo, fetching, allowed):
    host = f"localhost:{allowed.server_port}"
    inputs = f"user:\n![](http://{host}/picture/PNG)<end_of_turn>model:"
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 24}}
    reply = fetching.http.post("/generate", json=body).json()
    assert reply["generated_text"] == expected_text(zoo.oracle("gemma3"), [picture(7)])
    assert allowed.hosts == [host]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("stall", "limit of 4 seconds (--image-fetch-seconds)"),
        ("loop", "more than 5 redirects"),
        ("endless", "limit of 33,554,432 bytes (--payload-limit)"),
        ("missing", "status 404"),
        ("to/file:///picture.png", "must be a data URI, or an http"),
        ("to/http://127.0.0.1:port", "invalid URL"),
    ],
)
def test_a_bad_url_is_refused_by_number(fetching, allowed, path, message):
    response = ask(fetching, f"{allowed.url}/picture/PNG", f"{allowed.url}/{path}")
    assert response.status_code == 422
    assert error_message(response).startswith("image 2 ")
    assert message in error_message(response)


def test_an_address_that_is_not_allowed_sees_no_connection(server, fetching, allowed, forbidden):
    port = forbidden.server_port
    for url in (
        forbidden.url,
        f"{allowed.url}/to/{forbidden.url}",
        f"http://[::ffff:127.0.0.2]:{port}",
        f"http://2130706434:{port}",
    ):
        assert "not public (--allow-image-network)" in error_message(ask(fetching, url))
    assert (forbidden.connections, allowed.connections) == (0, 1)

    assert "not public" in error_message(ask(server, allowed.url))  # nothing is, by default
    chat(fetching, [f"![]({allowed.url}/picture/PNG)"])
    assert allowed.connections == 1


def test_others_are_served_while_a_fetch_is_slow(fetching, allowed):
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(ask, fetching, f"{allowed.url}/stall")
        wait_until(lambda: allowed.hosts)
        assert fetching.is_healthy()
        assert chat(fetching, ["a"], max_tokens=2).choices
        assert not slow.done()
        allowed.released.set()


def test_a_client_that_leaves_during_a_fetch_is_dropped(fetching, allowed):
    dropped = fetching.metric("tgi_request_failure", err="dropped")
    body = json.dumps(chat_body(image_parts(f"{allowed.url}/stall")))
    connection = HTTPConnection(fetching.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", body)
    wait_until(lambda: allowed.hosts)
    connection.close()
    wait_until(lambda: fetching.metric("tgi_request_failure", err="dropped") == dropped + 1)


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "10.0.0.1", "100.64.0.1", "169.254.0.1", "192.168.0.1", "224.0.0.1"),
        *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff0e::1"),
        *("::10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_which_addresses_count_as_public(address):
    """Only the rule is asked; nothing is contacted."""
    assert not is_public(ip_address(address))
    assert all(is_public(ip_address(each)) for each in ("11.0.0.1", "2600::1", "64:ff9b::b00:1"))
