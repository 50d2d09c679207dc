"""`text-generation-server`, called as TGI's launcher calls it, and sent what its router sent."""

import json
import os
import re
import signal
from pathlib import Path

import httpx
import pytest
from google.protobuf.json_format import ParseDict

from integration.support.asking import ANIMAL
from integration.support.processes import (
    SHARD_PROGRAM,
    metric,
    run_command,
    run_forked,
    start_shard,
)
from integration.support.strict_router import StrictRouter
from integration.support.tgi import needs_tgi, start_launcher
from tgi_eagle.wire import generate_pb2 as v3

RECORDING = Path(__file__).parent / "fixtures" / "tgi-router-calls.jsonl"
FAMILY = "qwen2_5_vl"
LOGGING = ("--logger-level", "INFO", "--json-output")
VARIABLES = os.environ | {
    **{"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
    **{"CUDA_MEMORY_FRACTION": "1", "CUDA_GRAPHS": "1,2,4,8,16,32", "ATTENTION": "paged"},
    **{"PREFIX_CACHING": "0", "HF_HUB_ENABLE_HF_TRANSFER": "1", "SAFETENSORS_FAST_GPU": "1"},
}


def logged(text):
    lines = [json.loads(line) for line in text.splitlines()]
    return "\n".join(f"{line['record']['level']['name']} {line['text']}" for line in lines)


def replay(shard):
    """Returns the router's books, and the requests that it sent."""
    router, requests, live = StrictRouter(shard), {}, None
    for line in RECORDING.read_text().splitlines():
        ((method, fields),) = json.loads(line).items()
        message = ParseDict(fields, getattr(v3, f"{method}Request")())
        # The number of steps depends on the draft, so a recorded Decode stands for a run of them.
        if method == "Decode":
            live = live and router.note(shard.v3.Decode(message))
        elif method == "Prefill":
            if not message.HasField("cached_batch"):
                router.drain(live)
            requests |= {request.id: request for request in message.batch.requests}
            live = router.note(shard.v3.Prefill(message))
        else:
            reply = getattr(shard.v3, method)(message)
            if method in ("FilterBatch", "ClearCache"):
                live = getattr(reply, "batch", None)
            if method == "Warmup":
                assert reply.max_input_tokens == message.max_input_tokens
                assert reply.max_supported_total_tokens > reply.max_total_tokens
    return router.drain(live), requests


def test_a_shard_from_start_to_sigterm_under_the_recorded_calls(zoo, tmp_path):
    flags = (*LOGGING, "--trust-remote-code", "--speculate", 3, "--dtype", "bfloat16")
    flags += ("--otlp-service-name", "text-generation-inference.router", "--max-input-tokens", 400)
    ours = {"TGI_EAGLE_DRAFT": str(zoo.trained_draft(FAMILY)), "TGI_EAGLE_METRICS_PORT": "0"}
    env, log = VARIABLES | ours | {"MAX_BATCH_SIZE": "7"}, tmp_path / "log"
    with (
        log.open("w") as file,
        start_shard(zoo.folder(FAMILY), *flags, cold=True, env=env, stdout=file) as shard,
    ):
        assert (shard.status().speculate, shard.status().max_batch_size) == (3, 7)
        router, requests = replay(shard)
        assert shard.is_idle()
        port = re.search(r"INFO Metrics are on 127.0.0.1 port (\d+)", logged(log.read_text()))[1]
        exposition = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        shard.process.send_signal(signal.SIGTERM)
        assert shard.process.wait(60) == 0
        assert not shard.path.exists()

    assert metric(exposition, "tgi_eagle_depth_accepted_total", prompt="image") > 0
    assert metric(exposition, "tgi_eagle_failed_requests_total") == 1
    assert re.search(r"WARNING Request \d+ failed: .*grammar", logged(log.read_text()))
    assert len(requests) - len(router.endings) == 2  # the cancelled ones
    checked = [check(zoo.oracle(FAMILY), router, requests[i]) for i in router.endings]
    assert (checked.count("greedy"), checked.count("json")) == (5, 1)


def check(oracle, router, request):
    chooser, ending = request.parameters, router.endings[request.id]
    if "wild" in chooser.grammar:
        assert json.loads(ending.text).keys() == ANIMAL["properties"].keys()
        return "json"
    parts = [c.image.data if c.HasField("image") else c.text for c in request.input_chunks.chunks]
    if chooser.grammar or chooser.do_sample or "user:\n" not in request.inputs:
        return None
    parts[0] = parts[0].partition("user:\n")[2]
    parts[-1] = parts[-1].removesuffix("<end_of_turn>model:")
    most = request.stopping_parameters.max_new_tokens
    assert router.column(request.id, "ids") == oracle.greedy(parts, most)
    prefill = router.generations[request.id][0].prefill_tokens.ids
    assert prefill == (oracle.inputs(parts)["input_ids"][0].tolist() * request.prefill_logprobs)
    return "greedy"


@pytest.mark.parametrize(
    ("flags", "variables", "name"),
    [
        (["--quantize", "exl2"], {}, "--quantize"),
        (["--otlp-endpoint", "collector"], {}, "--otlp-endpoint"),
        ([], {"ROPE_SCALING": "linear", "ROPE_FACTOR": "2"}, "--rope-scaling or --rope-factor"),
        ([], {"WEIGHTS_CACHE_OVERRIDE": "a"}, "--weights-cache-override"),
    ],
)
def test_what_cannot_be_honoured_stops_start_up_by_name(tmp_path, flags, variables, name):
    arguments = ("serve", tmp_path, *LOGGING, *flags)
    result = run_command(*arguments, program=SHARD_PROGRAM, env=VARIABLES | variables)
    assert result.returncode == 1
    assert re.fullmatch(f"error: tgi-eagle does not support .*{name}.*\n", result.stderr)


def test_download_weights_accepts_a_model_and_refuses_an_adapter(zoo, tmp_path):
    def download(model, run):
        flags = ("--extension", ".safetensors", *LOGGING, "--merge-lora")
        return run("download-weights", model, *flags, program=SHARD_PROGRAM, env=VARIABLES)

    done = download(zoo.folder("llama"), run_command)
    assert (done.returncode, logged(done.stdout)[:17]) == (0, "INFO The files of")
    (tmp_path / "adapter_config.json").write_text("{}")
    refused = download(tmp_path, run_forked)
    assert (refused.returncode, "LoRA adapter" in refused.stderr) == (1, True)


@needs_tgi
def test_the_launcher_is_warned_that_its_router_takes_no_image_for_qwen3_vl(zoo):
    with start_launcher(zoo.folder_for_tgi("qwen3_vl"), "lookup") as server:
        assert "TGI's router does not know qwen3_vl" in server.log.read_text()
