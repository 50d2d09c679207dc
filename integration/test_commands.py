"""The commands as a user types them, with tiny models."""

import json
import os
import re
import shutil
import socket
import sys
from xml.etree import ElementTree

import pytest

from integration.support.processes import run_command, run_forked
from tests.support.checkpoints import edit_json, picture
from tests.support.videos import clip
from tests.support.zoo import write_prompts
from tgi_eagle.core.shipped import DEFAULT_MODEL_ID, shipped_draft


def assert_one_line(result, pattern):
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{pattern}.*\n", result.stderr)


def test_train_then_generate(zoo, tmp_path):
    model, draft, image = zoo.folder("qwen2_5_vl"), tmp_path / "draft", tmp_path / "picture.png"
    data = write_prompts(tmp_path / "prompts.jsonl", "qwen2_5_vl", 60)
    trained = run_command(
        *("train", "--model-id", model, "--data", data, "--out", draft, "--image-rows", "vision"),
        *("--max-new-tokens", 32, "--batch-tokens", 256, "--learning-rate", 0.02, "--lookback", 48),
    )
    assert trained.returncode == 0, trained.stderr
    assert "prompts that it never saw" in trained.stdout
    assert json.loads((draft / "config.json").read_text())["lookback"] == 48

    image.write_bytes(picture(0))
    result = run_command(
        *(
            "generate",
            "What?",
            "--image",
            image,
            "--max-new-tokens",
            30,
            "--compare",
            "--speculate",
            4,
        ),
        env={**os.environ, "MODEL_ID": str(model), "TGI_EAGLE_DRAFT": str(draft)},
    )
    oracle = zoo.oracle("qwen2_5_vl")
    text = oracle.tokenizer.decode(
        oracle.greedy([picture(0), "What?"], 30), skip_special_tokens=True
    )
    assert result.stdout == re.sub(r"\r\n?", "\n", text.lstrip() + "\n")
    assert float(re.match(r"([\d.]+) tokens a step", result.stderr)[1]) > 1
    assert re.search(r"With the draft: .*\nWithout the draft: .*\n.*the same answer", result.stderr)


def test_bench_writes_a_table_json_and_a_chart(zoo, tmp_path):
    data = write_prompts(tmp_path / "prompts.jsonl", "qwen2_5_vl", 5)
    (tmp_path / "clip.mp4").write_bytes(clip(0))
    row = {"messages": [{"role": "user", "content": "<video>What?"}], "videos": ["clip.mp4"]}
    data.write_text(json.dumps(row) + "\n" + data.read_text())
    result = run_command(
        *(
            "bench",
            "--model-id",
            zoo.folder("qwen2_5_vl"),
            "--draft",
            zoo.trained_draft("qwen2_5_vl"),
        ),
        *("--data", data, "--limit", 3, "--video-max-frames", 4),
        *("--max-new-tokens", 16, "--speculate", "auto,5", "--streams", "1,4", "--context", 200),
        *("--transformers", "--serving", "--ignore-eos", "--out", tmp_path),
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"speculate 5 .* [\d.]+ \+ [\d.]+ \+ [\d.]+ .* 4/4", result.stdout)
    assert re.search(r"4 streams, 200 prompt tokens: .*\n.*second question", result.stdout)
    assert 1 <= float(re.search(r"MB, ([\d.]+) of 16 bits", result.stdout)[1]) < 2.5  # padding
    one, four = (
        case["results"] for case in json.loads((tmp_path / "bench.json").read_text())["cases"]
    )
    assert list(one) == [*four, "transformers", "engine alone"]
    assert len({tuple(answer["text"] for answer in each["answers"]) for each in one.values()}) == 1
    assert {each["tokens_per_answer"] for each in one.values()} == {16}
    assert (four["plain"]["tokens_per_step"], four["speculate 5"]["tokens_per_step"] > 1) == (
        1,
        True,
    )
    assert ElementTree.parse(tmp_path / "bench.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("shape", ["135m", pytest.param("8b", marks=pytest.mark.gpu)])
def test_bench_times_passes_on_random_weights(shape):
    run, backend = (run_command, "cuda") if shape == "8b" else (run_forked, "cpu")
    result = run("bench", "--synthetic", shape, "--backend", backend)
    times = r" +[\d.]+ +\d+% +[\d.]+"  # a step, its share of the bandwidth, and its verifying
    assert re.search(rf"\n +1 +0{times} +- ", result.stdout), result.stderr
    assert re.search(rf"\n +1 +7{times} +[\d.]+ .* tokens a step\n", result.stdout)


def test_a_missing_file_gets_one_line(tmp_path):
    gone = tmp_path / "gone"
    assert_one_line(run_command("generate", "x", "--image", gone), "gone: No such file")
    assert_one_line(run_command("train", "--data", gone, "--out", tmp_path), "gone: No such file")
    assert_one_line(run_command("generate", "x", "--model-id", gone), "gone: no such folder")


def test_an_unknown_architecture_gets_one_line(zoo, tmp_path):
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    edit_json(model / "config.json", model_type="gpt2")
    result = run_command("serve", "--port", 0, "--model-id", model)
    assert_one_line(result, "config.json: model_type 'gpt2' is not supported")


def test_a_draft_that_does_not_fit_gets_one_line(zoo):
    draft = shipped_draft(DEFAULT_MODEL_ID)
    result = run_command("generate", "x", "--model-id", zoo.folder("llama"), "--draft", draft)
    assert_one_line(result, "config.json: target_hidden_size is 576, but the target has 48")


def test_a_seed_without_sampling_gets_one_line():
    assert_one_line(run_command("generate", "x", "--seed", 1), "needs a --temperature")


def test_a_taken_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_command("serve", "--port", taken.getsockname()[1]), "already in use")


def test_training_never_overwrites_a_model(zoo, tmp_path):
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    data = write_prompts(tmp_path / "prompts.jsonl", "llama", 2)
    result = run_forked("train", "--model-id", model, "--data", data, "--out", model)
    result.stderr = re.sub(r"\[[\d:]+\] Loading: .*\n", "", result.stderr)
    assert_one_line(result, "holds a model that is not a draft")


@pytest.mark.parametrize("module", ["router_adapter.server", "tgi_eagle.cli"])
def test_the_routers_process_never_imports_torch(module):
    check = f"import sys, {module}; print('torch' in sys.modules)"
    assert run_command("-c", check, program=sys.executable).stdout == "False\n"


def test_bench_holds_the_kernels_to_the_processors_limits():
    result = run_forked("bench", "--synthetic", "kernels", "--quantize", "int8")
    assert result.stdout.startswith("int8 on the cpu backend")
    assert len(re.findall(r"\d G multiply-adds/s, \d+% of the peak", result.stdout)) == 3
    assert len(re.findall(r"\d GB/s, \d+% of the memory's bandwidth", result.stdout)) == 3
