"""Tensor parallelism with graphs: each rank captures its own, and a step is one message."""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.interpreted
def test_two_ranks_replay_their_graphs_on_one_message_and_unpickle_nothing(zoo, tmp_path):
    pytest.importorskip("triton")
    folders = zoo.folder("gemma3"), zoo.trained_draft("gemma3")
    command = [sys.executable, "-m", "tests.support.graph_ranks", *folders]
    env = os.environ | {"WORLD_SIZE": "2", "TGI_EAGLE_RENDEZVOUS": (tmp_path / "meet").as_uri()}
    with subprocess.Popen(command, env=env | {"RANK": "1"}) as worker:
        try:
            printed = subprocess.check_output(command, env=env | {"RANK": "0"}, timeout=300)
            assert worker.wait(60) == 0
        finally:
            worker.kill()
    result = json.loads(printed)
    assert result["tokens"] == zoo.oracle("gemma3").greedy(["abc"], 8)
    assert result["messages"] == result["steps"] < 7 and not result["eager"]
