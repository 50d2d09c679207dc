"""Rewrites fixtures/tgi-router-calls.jsonl: `python -m integration.record_tgi`.

It needs `text-generation-router` on PATH, and runs it in front of a shard that notes each call.
"""

import base64
import json
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from integration.support.asking import ANIMAL, chat, inputs
from integration.support.processes import wait_until
from integration.support.tgi import start_program
from integration.test_drop_in import FAMILY, RECORDING
from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import make_engine
from tests.support.zoo import Zoo
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.generate_service import GenerateService
from tgi_eagle.shard.server import serving

METHODS = ("ServiceDiscovery", "Info", "Health", "Warmup")
METHODS += ("Prefill", "Decode", "FilterBatch", "ClearCache")


def note_calls(calls):
    def noting(method, serve):
        def call(service, request, context):
            if method == "Warmup":
                use_our_picture(request)
            if not (method == "Decode" and method in calls[-1]):
                calls.append({method: MessageToDict(request, preserving_proto_field_name=True)})
            time.sleep(0.01)  # so that long answers outlast what is sent beside them
            return serve(service, request, context)

        return call

    for method in METHODS:
        setattr(GenerateService, method, noting(method, getattr(GenerateService, method)))


def use_our_picture(warmup):
    ours = picture(0, (20, 20))
    for request in warmup.batch.requests:
        encoded = base64.b64encode(ours).decode()
        request.inputs = re.sub(r"(?<=base64,)[^)]*", encoded, request.inputs)
        for chunk in request.input_chunks.chunks:
            if chunk.HasField("image"):
                chunk.image.data = ours


def use(server, engine):
    def generate(parts, **parameters):
        body = {"inputs": inputs(parts), "parameters": {"max_new_tokens": 24, **parameters}}
        server.http.post("/generate", json=body).raise_for_status()

    def endless_stream(stack):
        grammar = {"type": "regex", "value": "[a-z]{2000}"}
        body = {"inputs": "a", "parameters": {"max_new_tokens": 400, "grammar": grammar}}
        lines = stack.enter_context(
            server.http.stream("POST", "/generate_stream", json=body)
        ).iter_lines()
        next(lines)
        return lines

    generate(chat_parts(0), top_n_tokens=2)
    generate([picture(1, (30, 20)), "What?"], decoder_input_details=True)
    chat(server, [picture(2, (10, 10)), picture(3, (30, 30)), "Compare them."])
    server.openai.completions.create(model="tgi", prompt=inputs(["b"]), max_tokens=9, temperature=0)
    generate(["c"], do_sample=True, seed=1, temperature=0.7, top_k=9, watermark=True, stop=["z"])
    generate(["d"], grammar={"type": "json", "value": ANIMAL}, max_new_tokens=80)
    generate(["e"], grammar={"type": "regex", "value": "("})
    with ExitStack() as first, ExitStack() as second:
        streams = [endless_stream(first), endless_stream(second)]  # noqa: F841 - keeps them open
        first.close()
        time.sleep(0.5)
    wait_until(lambda: engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity)
    generate(chat_parts(0, 1))


def main():
    calls = []
    note_calls(calls)
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(Path(folder))
        engine = make_engine(zoo.target(FAMILY))
        command = ["text-generation-router", "--tokenizer-name", zoo.folder_for_tgi(FAMILY)]
        command += ["--master-shard-uds-path", f"{folder}/shard-0", "--max-input-tokens", 100]
        command += ["--max-total-tokens", 512, "--max-batch-prefill-tokens", 256]
        with serving(engine, f"{folder}/shard", ModelOptions("")), start_program(command) as server:
            use(server, engine)
            server.is_healthy()
    RECORDING.write_text("".join(json.dumps(call, separators=(",", ":")) + "\n" for call in calls))


if __name__ == "__main__":
    main()
