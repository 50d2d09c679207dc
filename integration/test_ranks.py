"""One model over several processes, on Gloo, through the router."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest
import torch

from integration.support.asking import chat, expected_text, inputs
from integration.support.forking import ForkedProcess
from integration.support.processes import (
    SHARD_PROGRAM,
    free_port,
    run_forked,
    running,
    start_attached_server,
    start_server,
    start_tiny_server,
    wait_until,
)
from integration.support.tgi import needs_tgi, start_launcher
from integration.test_supervision import ENDLESS, is_gone
from integration.test_trainer import CAPTURE, LEARNING, last_loss, succeed
from tests.support.adapters import save_adapter
from tests.support.checkpoints import VISION_FAMILIES, chat_parts
from tests.support.zoo import openai_messages, write_prompts
from tgi_eagle.train.features import Features


def text(reply):
    return reply.choices[0].message.content


def check_answers(server, family, oracles):
    """They are those of transformers, with the adapter and without, and whatever the batch."""
    cases = [
        (name, chat_parts(seed * (family in VISION_FAMILIES), seed))
        for seed in range(3)
        for name in oracles
    ]

    def ask(case):
        return server.openai.chat.completions.create(
            model=case[0],
            messages=openai_messages(case[1]),
            max_tokens=24,
            temperature=0,
            logprobs=True,
        )

    with ThreadPoolExecutor(len(cases)) as clients:
        replies = [*clients.map(ask, cases)]
    assert [*map(text, replies)] == [expected_text(oracles[name], parts) for name, parts in cases]
    assert sum(reply.speculation["accepted"] for reply in replies) > 10
    alone = ask(cases[-1]).choices[0].logprobs.content
    assert [e.logprob for e in alone] == [
        e.logprob for e in replies[-1].choices[0].logprobs.content
    ]

    assert [model.id for model in server.openai.models.list()][1:] == ["tuned"]
    body = {
        "inputs": inputs(cases[1][1]),
        "parameters": {"max_new_tokens": 24, "adapter_id": "tuned"},
    }
    assert server.http.post("/generate", json=body).json()["generated_text"] == text(replies[1])
    with pytest.raises(openai.UnprocessableEntityError, match="no adapter 'tunde'; loaded: tuned"):
        ask(("tunde", ["a"]))


def with_adapter(zoo, family, folder):
    """The oracles by their served names, and the flags that serve them."""
    oracles = {"tgi": zoo.oracle(family), "tuned": save_adapter(zoo.oracle(family), folder, 1)}
    flags = ("--draft", zoo.trained_draft(family), "--speculate", 5)
    return oracles, (*flags, "--lora-adapters", f"tuned={folder}")


def test_serve_runs_two_ranks_with_a_draft_and_an_adapter_and_ends_them(zoo, tmp_path):
    oracles, flags = with_adapter(zoo, "llama", tmp_path)
    with start_server("--model-id", zoo.folder("llama"), "--num-shard", 2, *flags) as server:
        check_answers(server, "llama", oracles)
        ranks = server.rank_processes
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert len(ranks) == 2 and all(map(is_gone, ranks))
        assert "error" not in server.log.read_text()


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_ranks_give_one_ranks_tokens_with_a_draft_and_an_adapter(zoo, family, tmp_path):
    oracles, flags = with_adapter(zoo, family, tmp_path)
    with start_attached_server(zoo.folder(family), *flags, ranks=2) as server:
        check_answers(server, family, oracles)
        server.shard.process.terminate()
        assert [rank.wait(60) for rank in server.shard.processes] == [0, 0]


def test_when_a_rank_dies_or_freezes_requests_fail_and_all_ranks_are_replaced(zoo):
    # Three ranks for two key/value heads, so one of those is replicated.
    with start_tiny_server(zoo, "llama", "--num-shard", 3, "--max-step-seconds", 5) as server:
        for fate in ("killed", "frozen"):
            ranks = server.rank_processes
            stream = chat(server, ["a"], stream=True, extra_body={"speculate": 0}, **ENDLESS)
            ranks[2].kill() if fate == "killed" else ranks[2].suspend()
            with pytest.raises(openai.APIError):
                list(stream)
            wait_until(lambda ranks=ranks: all(map(is_gone, ranks)))
            wait_until(server.is_healthy, 180)
        assert text(chat(server, ["b"])) == expected_text(zoo.oracle("llama"), ["b"])


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_ranks_that_are_started_apart_meet_over_tcp_and_miss_each_other(zoo, tmp_path, fate):
    address = f"127.0.0.1:{free_port()}"
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["TGI_EAGLE_MAX_STEP_SECONDS"] = "5"
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "TGI_EAGLE_DRAFT": str(zoo.trained_draft("gemma3"))}
    command = [
        SHARD_PROGRAM,
        "serve",
        zoo.folder("gemma3"),
        "--sharded",
        "--uds-path",
        "shard",
        "--tcp-address",
        address,
    ]
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        first, second = (
            stack.enter_context(
                running(
                    command,
                    ForkedProcess,
                    cwd=tmp_path,
                    stderr=log,
                    env=os.environ | variables | {"RANK": rank},
                )
            )
            for rank in "01"
        )
        server = stack.enter_context(start_server("--shard-address", address))
        assert text(chat(server, chat_parts(1))) == expected_text(
            zoo.oracle("gemma3"), chat_parts(1)
        )
        assert (tmp_path / "shard-1").is_socket() and not psutil.Process(
            server.process.pid
        ).children()
        second.send_signal(fate)
        stack.callback(second.kill)
        assert first.wait(60) == 1  # though it was idle
        assert re.search("error: another rank died", (tmp_path / "log").read_text())
        wait_until(lambda: not server.is_healthy())


@needs_tgi
def test_two_ranks_and_an_adapter_behind_tgi(zoo, tmp_path):
    family, parts = "qwen2_5_vl", chat_parts(1)
    tuned = save_adapter(zoo.oracle(family), tmp_path, 1)
    flags = (
        "--num-shard",
        2,
        "--lora-adapters",
        f"tuned={tmp_path}",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    )
    with start_launcher(
        zoo.folder_for_tgi(family), zoo.trained_draft(family), *flags, GLOO_SOCKET_IFNAME="lo"
    ) as server:
        assert text(chat(server, parts)) == expected_text(zoo.oracle(family), parts)
        body = {
            "inputs": inputs(parts),
            "parameters": {"max_new_tokens": 24, "adapter_id": "tuned"},
        }
        assert server.http.post("/generate", json=body).json()["generated_text"] == expected_text(
            tuned, parts
        )
        assert server.shard.metric("tgi_eagle_depth_accepted_total") > 0
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_capture_and_online_training_with_a_sharded_target(zoo, tmp_path):
    given = (
        "--model-id",
        zoo.folder("gemma3"),
        "--data",
        write_prompts(tmp_path / "rows.jsonl", "gemma3", 12),
        *CAPTURE,
    )
    succeed("capture", *given, "--num-shard", 2, "--out", tmp_path / "states", ranks=2)
    features = Features.load(min((tmp_path / "states").glob("*.safetensors")))
    expected = zoo.oracle("gemma3").run(
        chat_parts(1, 100), features.tokens[features.answer_positions].tolist()
    )
    torch.testing.assert_close(features.final.float(), expected.final, atol=1e-3, rtol=2**-7)

    learning = (*given, *LEARNING, "--online", "--epochs", 3)
    two = succeed("train", *learning, "--num-shard", 2, "--out", tmp_path / "two", ranks=2)
    assert last_loss(two) == pytest.approx(
        last_loss(succeed("train", *learning, "--out", tmp_path / "one")), abs=2e-3
    )
    alone = run_forked("train", *learning, "--num-shard", 2, "--out", tmp_path / "none")
    assert (alone.returncode, "start this command with torchrun" in alone.stderr) == (1, True)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_two_gpus_on_nccl(zoo):
    with start_tiny_server(
        zoo,
        "qwen2_5_vl",
        "--num-shard",
        2,
        "--backend",
        "cuda",
        "--dtype",
        "float16",
        "--speculate",
        4,
    ) as server:
        reply = chat(server, chat_parts(1), max_tokens=12)
        assert text(reply) == expected_text(zoo.oracle("qwen2_5_vl"), chat_parts(1), 12)
        assert reply.speculation["drafted"]
