"""lm-eval and guidellm, with their default settings, against SmolLM2-135M behind our router."""

import json
import sys
from pathlib import Path

import pytest

from integration.support.processes import run_command, start_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Zürich"], 0),
    ("Two plus two is", ["five", "four", "twenty-two"], 1),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "north"], 0),
    ("A baby cat is called a", ["calf", "puppy", "kitten"], 2),
    ("The sun rises in the", ["west", "east", "evening ☀"], 1),
    ("Bees make", ["milk", "noise<|im_end|>", "honey"], 2),
]


@pytest.fixture(scope="module")
def server():
    # In float32, since log-probabilities are compared.
    with start_server("--model-id", MODEL, "--dtype", "float32") as server:
        yield server


def run_tool(name, folder, *arguments):
    result = run_command(*arguments, program=Path(sys.executable).with_name(name), cwd=folder)
    assert result.returncode == 0, result.stderr[-3000:]


def write_tasks(folder):
    rows = [{"question": q, "choices": choices, "label": label} for q, choices, label in QUESTIONS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "question",
    }
    choose = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    write = {"output_type": "generate_until", "doc_to_target": "{{choices[label]}}"}
    write["generation_kwargs"] = {"until": ["."], "max_gen_toks": 12, "do_sample": False}
    for name, task in (("choose", choose), ("write", write)):
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))


def lm_eval_answers(folder, backend, model_arguments):
    """For each task, what the model gave for each of its requests."""
    run_tool(
        "lm_eval",
        folder,
        *("--model", backend, "--model_args", model_arguments, "--device", "cpu"),
        *("--tasks", "choose,write", "--include_path", folder),
        *("--log_samples", "--output_path", folder / backend),
    )
    answers = {}
    for task in ("choose", "write"):
        (log,) = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        samples = map(json.loads, log.read_text().splitlines())
        answers[task] = [answer for sample in samples for answer in sample["filtered_resps"]]
    return answers


def test_lm_eval_scores_and_generates_as_with_its_own_backend(server, tmp_path):
    write_tasks(tmp_path)
    address = f"model={MODEL},base_url={server.url}/v1/completions"
    ours = lm_eval_answers(tmp_path, "local-completions", address)
    theirs = lm_eval_answers(tmp_path, "hf", f"pretrained={MODEL},dtype=float32")

    scores, are_greedy = zip(*ours["choose"], strict=True)
    their_scores, their_are_greedy = zip(*theirs["choose"], strict=True)
    assert len(scores) == 3 * len(QUESTIONS)
    assert [*map(float, scores)] == pytest.approx([*map(float, their_scores)], abs=1e-3)
    assert are_greedy == their_are_greedy and len(set(are_greedy)) == 2
    assert ours["write"] == theirs["write"]


@pytest.mark.parametrize("route", ["", "/v1/completions", "/v1/responses"])
def test_guidellm_completes_a_run(server, tmp_path, route):
    backend = f"kind=openai_http,target={server.url}" + (route and f",request_format={route}")
    run_tool(
        "guidellm",
        tmp_path,
        *("run", "--backend", backend, "--profile", "kind=concurrent,streams=2"),
        *("--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
    )
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not (requests["errored"] or requests["incomplete"])
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 6
