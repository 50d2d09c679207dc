"""Shards that die or freeze, and the ways in which a server ends."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from integration.support.asking import chat, expected_text
from integration.support.processes import (
    start_attached_tiny_server,
    start_server,
    start_shard,
    start_tiny_server,
    wait_until,
)

ENDLESS = {"max_tokens": 480, "response_format": {"type": "regex", "value": "[a-z]{2000}"}}


def paused_stream(server):
    """An open stream that cannot end, since its shard has been stopped."""
    shard = server.shard_process
    stream = chat(server, ["a"], stream=True, extra_body={"speculate": 0}, **ENDLESS)
    shard.suspend()
    return stream, shard


def is_gone(process):
    return not process.is_running() or process.status() == "zombie"


def poll(server, path, shard):
    """The statuses that a route gives until the shard is gone."""
    statuses = set()
    while not is_gone(shard):
        statuses.add(server.http.get(path).status_code)
    return statuses


def test_a_killed_and_then_a_frozen_shard_are_replaced(zoo):
    expected = expected_text(zoo.oracle("llama"), ["b"])
    with start_tiny_server(zoo, "llama", "--max-step-seconds", 4) as server:
        for fate, cause in (("killed", "stopped answering"), ("frozen", "answer")):
            socket_path = server.shard.path
            stream, shard = paused_stream(server)
            if fate == "killed":
                shard.kill()
            with ThreadPoolExecutor() as clients:
                polls = [
                    clients.submit(poll, server, path, shard) for path in ("/health", "/metrics")
                ]
                with pytest.raises(openai.APIError, match=cause):
                    list(stream)
            assert polls[0].result() <= {200, 503} and polls[1].result() <= {200}
            health = server.http.get("/health")
            assert (health.status_code, health.json()["error_type"]) == (503, "healthcheck")
            assert server.http.post("/generate", json={"inputs": "a"}).status_code == 503
            assert server.metric("tgi_batch_current_size") == 0

            wait_until(server.is_healthy, 120)
            assert chat(server, ["b"]).choices[0].message.content == expected
            assert is_gone(shard) and not socket_path.exists()
        assert server.log.read_text().count("Restarting") == 2
        assert "Traceback" not in server.log.read_text()


def test_the_server_ends_if_no_new_shard_will_start(zoo, tmp_path):
    draft = shutil.copytree(zoo.trained_draft("llama"), tmp_path / "draft")
    with start_server("--model-id", zoo.folder("llama"), "--draft", draft) as server:
        shutil.rmtree(draft)
        server.shard_process.kill()
        assert server.process.wait(120) == 1
        assert server.log.read_text().count("no such folder") == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_drains_running_requests_and_takes_no_new_ones(zoo, number):
    with start_tiny_server(zoo, "llama") as server:
        socket_path = server.shard.path
        stream, shard = paused_stream(server)
        server.process.send_signal(number)

        def is_closed():
            try:
                httpx.get(f"{server.url}/info", trust_env=False)
            except httpx.TransportError:
                return True

        wait_until(is_closed)
        shard.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert is_gone(shard) and not socket_path.exists()


def test_requests_that_outlast_the_drain_are_told_so(zoo):
    with (
        start_attached_tiny_server(zoo, "llama", "--graceful-termination-timeout", 1) as server,
        ThreadPoolExecutor() as clients,
    ):
        stream, shard = paused_stream(server)
        whole = clients.submit(server.http.post, "/generate", json={"inputs": "a"})
        wait_until(lambda: "tgi_request_count 2" in server.http.get("/metrics").text)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="the server shut down"):
            list(stream)
        assert (whole.result().status_code, "shut down" in whole.result().text) == (503, True)
        shard.resume()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_shard_does_not_outlive_a_killed_router(zoo):
    with start_tiny_server(zoo, "llama") as server:
        shard, socket_path = server.shard_process, server.shard.path
        server.process.kill()
        assert server.process.wait(60) == -signal.SIGKILL
        wait_until(lambda: is_gone(shard))
        assert not socket_path.parent.exists()


def test_a_shard_ends_whichever_of_its_threads_gets_the_signal(zoo):
    with start_shard(zoo.folder("llama"), "--draft", "none") as shard:
        wait_until(shard.is_idle)
        threads = psutil.Process(shard.process.pid).threads()
        os.kill(max(thread.id for thread in threads), signal.SIGTERM)  # Linux prefers that thread
        assert shard.process.wait(20) == 0
