"""Huge pictures and texts are answered or refused, and harm no other request."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from PIL import Image

from integration.support.asking import chat, chat_body, error_message, expected_text, image_parts
from integration.support.guards import MIB, is_resting, unharmed
from integration.support.processes import wait_until
from tests.support.checkpoints import encoded
from tests.support.zoo import data_uri

GREY = (120, 120, 120)


@cache
def _photo():
    return encoded(Image.new("RGB", (9248, 6936), GREY), "JPEG")


def photo(number):
    """Bytes after a JPEG's end keep it out of the image cache."""
    return _photo() + str(number).encode()


def test_photos_of_64_megapixels_take_turns(zoo, server):
    expected = expected_text(zoo.oracle("gemma3"), [encoded(Image.new("RGB", (32, 32), GREY))])
    photos = [photo(number) for number in range(4)]
    # One decoded photo takes 245 MiB.
    with unharmed(server, peak_bytes=600 * MIB), ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda data: chat(server, [data]), photos))
    assert [reply.choices[0].message.content for reply in replies] == [expected] * 4


def test_photos_whose_client_has_gone_are_not_decoded(server):
    urls = [data_uri(photo(number)) for number in range(10, 26)]
    body = json.dumps(chat_body(image_parts(*urls), max_tokens=1)).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    shard = server.shard_process

    def cpu_seconds():
        return sum(shard.cpu_times()[:2])

    started = cpu_seconds()
    chat(server, [photo(9)], max_tokens=1)
    one_photo, idle_bytes = cpu_seconds() - started, shard.memory_info().rss
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(head.encode() + body)
        wait_until(lambda: shard.memory_info().rss > idle_bytes + 200 * MIB)
    left = cpu_seconds()
    wait_until(lambda: is_resting(server))
    assert cpu_seconds() - left < 6 * one_photo  # all of them would take 16 times that


@pytest.mark.parametrize("size", [(1, 3_000_000), (3_000_000, 1)])
def test_a_thread_of_a_picture_is_refused(server, size):
    body = chat_body(image_parts(data_uri(encoded(Image.new("1", size)))))
    with unharmed(server, peak_bytes=200 * MIB):
        response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 422
    assert "a side beyond the limit of 65,535 pixels" in error_message(response)


def test_text_that_cannot_fit_is_refused(server):
    body = chat_body("\N{GRINNING FACE}" * 1_900_000)  # a gigabyte, if it were all tokenized
    with unharmed(server, peak_bytes=400 * MIB):
        response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 422
    assert "tokens exceed the limit of 511" in error_message(response)
