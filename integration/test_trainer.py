"""The trainer's commands as real processes: several ranks, a kill, and the way out to a server."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from integration.support.forking import ForkedProcess
from integration.support.processes import run_command, run_forked, running, wait_until
from tests.support.checkpoints import chat_parts
from tests.support.zoo import write_prompts
from tgi_eagle import api

CAPTURE = ("--max-new-tokens", 24)
LEARNING = ("--batch-tokens", 256, "--learning-rate", 0.02, "--no-mixed-precision")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")


def succeed(*arguments, run=run_forked, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def under_torchrun(*arguments):
    ranks = (*TORCHRUN, "--nproc-per-node", 2, "-m", "tgi_eagle.cli")
    return succeed(*ranks, *arguments, run=run_command, program=sys.executable)


def last_loss(report):
    (loss,) = re.findall(r"last loss was (\d+\.\d+)", report)
    return float(loss)


@pytest.fixture(scope="module")
def model(zoo):
    return ("--model-id", zoo.folder("qwen2_5_vl"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl", "qwen2_5_vl", 60)


@pytest.fixture(scope="module")
def features(model, data):
    out = data.parent / "states"
    report = succeed("capture", *model, "--data", data, *CAPTURE, "--out", out, ranks=2)
    assert re.fullmatch(r".*states holds \d\d answers, in [\d.]+ MB.\n(Rows .*\n)?", report)
    return out


def test_two_ranks_online_agree_with_one_offline(model, data, features, tmp_path):
    settings = (*model, *LEARNING, "--epochs", 2, "--mix-hidden-states", 0.2)
    one = succeed("train", *settings, "--features", features, "--out", tmp_path / "one")
    train = ("train", *settings, "--data", data, *CAPTURE, "--out")
    reports = {
        "two": succeed(*train, tmp_path / "two", ranks=2),
        "split": under_torchrun(*train, tmp_path / "split", "--fsdp", "--context-parallel-size", 2),
    }
    for way, report in reports.items():
        assert last_loss(report) == pytest.approx(last_loss(one), abs=1e-3)
        drafts = [load_file(tmp_path / name / "model.safetensors") for name in ("one", way)]
        torch.testing.assert_close(*drafts, atol=2e-3, rtol=2**-6)  # bfloat16


def test_the_leaders_of_a_sharded_target_shard_a_draft_and_split_its_samples(model, tmp_path):
    data = write_prompts(tmp_path / "prompts.jsonl", "qwen2_5_vl", 8)
    train = ("train", *model, *LEARNING, "--drafter", "dspark", "--epochs", 2, "--data", data)
    train += ("--max-new-tokens", 8, "--out")
    one = succeed(*train, tmp_path / "one")
    ways = ("--num-shard", 2, "--fsdp", "--context-parallel-size", 2)
    four = succeed(*train, tmp_path / "four", *ways, ranks=4)
    assert last_loss(four) == pytest.approx(last_loss(one), abs=1e-3)


def test_a_killed_run_resumes_to_the_same_draft_whose_exports_serve_alike(
    model, features, tmp_path
):
    eager = tmp_path / "eager.py"
    eager.write_text(
        "import tgi_eagle.train.loop as m; m._CHECKPOINT_SECONDS = 0; import tgi_eagle.cli.__main__"
    )
    train = ("train", *model, *LEARNING, "--epochs", 12, "--features", features, "--out")
    whole = succeed(*train, tmp_path / "whole")
    draft = tmp_path / "draft"
    with running([eager, *train, draft], ForkedProcess) as process:
        wait_until(lambda: (draft / "model.safetensors").exists())
        process.kill()
    assert list(draft.glob("work/checkpoint-*.pt"))
    assert last_loss(succeed(*train, draft)) == last_loss(whole)
    assert (draft / "model.safetensors").read_bytes() == (
        tmp_path / "whole/model.safetensors"
    ).read_bytes()

    counts = []
    for layout in (None, "speculators", "specforge"):
        if layout:
            assert "Note: " in succeed(
                "export", draft, "--format", layout, "--out", tmp_path / layout
            )
        served = api.load(model[1], draft=tmp_path / (layout or "draft"), speculate=5)
        answers = [served.generate(chat_parts(1, seed), max_new_tokens=24) for seed in range(4)]
        counts.append([answer.tokens_per_step for answer in answers])
    assert counts[0] == counts[1] == counts[2]
    assert sum(counts[0]) / 4 > 1.3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--data", "a", "--features", "b"), "give either --data or --features"),
        (("--features", "a", "--starter-rows", 9), "--starter-rows does not apply to --features"),
        (("--image-dir", "a"), "--image-dir is for a file of chats"),
        (("--features", "a", "--online"), "--online does not apply to --features"),
        (("--data", "a", "--init", "b", "--layers", 2), "--layers does not apply to --init"),
        (
            ("--features", "a", "--drafter", "medusa", "--parallel-heads", 1),
            "--parallel-heads does not",
        ),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(tmp_path, flags, message):
    result = run_forked("train", "--out", tmp_path, *flags)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"error: {message}")


def test_with_no_data_it_shows_progress_and_owns_up_to_a_poor_draft(zoo, tmp_path):
    flags = ("--starter-rows", 21, "--max-new-tokens", 8, "--epochs", 1, "--out", tmp_path)
    result = run_forked("train", "--model-id", zoo.folder("idefics3"), *flags)
    assert result.returncode == 0, result.stderr
    phases = re.findall(r"^\[[\d:]+\] (\w+)", result.stderr, re.MULTILINE)
    assert list(dict.fromkeys(phases)) == ["Loading", "Capturing", "Preparing", "Learning"]
    assert "expect roughly" in result.stderr
    assert re.search("too little data: .* more --starter-rows", result.stdout)
    assert json.loads((tmp_path / "config.json").read_text())["lookback"] == 256
