"""`tgi-eagle bench --server` and `--pause`, against our own server and a stub."""

import asyncio
import base64
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from integration.support.processes import free_port, run_command
from tests.support.checkpoints import picture
from tests.support.zoo import write_prompts
from tgi_eagle.bench.external import connect
from tgi_eagle.bench.pause import measure_pause
from tgi_eagle.bench.results import BenchRequest, Result
from tgi_eagle.bench.server_address import ServerAddress
from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.images import decode_image

REQUEST = BenchRequest("row 1", [Message("user", [picture(0), "What?"])], 4)
ROLE = {"choices": [{"delta": {"role": "assistant", "content": None}}]}
TEXT = {"choices": [{"delta": {"content": "a\u2028b"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"completion_tokens": 2, "prompt_tokens": 7}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(200 if self.server.models else 404, "application/json")
        self.wfile.write(json.dumps({"data": [{"id": id} for id in self.server.models]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"]
        if self.server.key and key != f"Bearer {self.server.key}":
            self.begin(401, "text/plain")
            self.wfile.write(f"wrong: {key}".encode())
        elif body.keys() & self.server.refuses:
            self.begin(400, "text/plain")
        else:
            self.server.bodies.append(body)
            self.begin(self.server.status, self.server.kind)
            self.wfile.write(b": keep-alive\r\n\r\n")
            for event in self.server.events:
                if callable(event):
                    event()
                else:
                    self.wfile.write(
                        f"data:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode()
                    )

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Stub(ThreadingHTTPServer):
    status, kind, key = 200, "text/event-stream", None
    models, refuses, events = ("theirs",), frozenset(), (ROLE, TEXT, TEXT, END, USAGE)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.url = [], f"127.0.0.1:{self.server_port}"


@pytest.fixture
def stub():
    with Stub() as stub:
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        yield stub
        stub.shutdown()


def with_contender(url, use, **settings):
    async def run():
        address = ServerAddress.parse(f"my.stub={url}")
        async with connect(address, "ours", BenchSettings(**settings), [REQUEST]) as contender:
            return await use(contender)

    return asyncio.run(run())


def measure(url, turns=1, **settings):
    async def use(contender):
        result = Result("")
        for _ in range(turns):
            await contender.measure([REQUEST], result, cached=False)
        return contender, result.answers

    return with_contender(url, use, **settings)


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
@pytest.mark.parametrize("root", ["127.0.0.1:80", "http://127.0.0.1:80/proxy"])
def test_a_url_is_taken_as_it_is_pasted(root, end):
    expected = f"http://{root.removeprefix('http://')}/v1"
    assert ServerAddress.parse(f"a={root}{end}") == ServerAddress("a", expected)


@pytest.mark.parametrize(
    "servers",
    [
        ["http://127.0.0.1"],
        ["a b=127.0.0.1"],
        ["a=ftp://127.0.0.1"],
        ["a=127.0.0.1:port"],
        ["a=http:/127.0.0.1:8080"],
        ["a=http://me:secret@127.0.0.1"],
        ["plain=127.0.0.1"],
        ["a=127.0.0.1:1", "a=127.0.0.1:2"],
    ],
)
def test_a_bad_server_flag_is_refused(servers):
    with pytest.raises(SetupError, match="--server") as refusal:
        BenchSettings(server=servers).check()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("models", "chosen"), [((), "ours"), (("a", "b"), "a"), (("a", "ours"), "ours")]
)
def test_the_model_is_found(stub, models, chosen):
    stub.models = models
    measure(stub.url)
    assert {body["model"] for body in stub.bodies} == {chosen}


def test_sampling_is_neutral_as_far_as_the_server_takes_it(stub):
    stub.refuses = {"repeat_penalty"}
    contender, _ = measure(stub.url, temperature=0.5)
    neutral = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "cache_prompt": False}
    assert neutral.items() <= stub.bodies[-1].items()
    assert contender.refused_fields == ["repeat_penalty"]


def test_each_turn_has_the_same_pixels_in_a_new_file(stub):
    measure(stub.url, turns=2)
    parts = [body["messages"][0]["content"][0] for body in stub.bodies]
    urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
    trial, *files = [base64.b64decode(url.removeprefix("data:image/png;base64,")) for url in urls]
    assert len(set(files)) == 2
    assert decode_image(files[0]) == decode_image(files[1]) == decode_image(picture(0))
    assert decode_image(trial) != decode_image(picture(0))


def test_the_first_token_is_the_first_chunk_with_text(stub):
    marks = []

    def mark():
        time.sleep(0.01)  # so that the role arrives alone
        marks.append(time.monotonic())

    stub.events = (ROLE, mark, TEXT, TEXT, END, USAGE)
    _, (answer,) = measure(stub.url)
    assert answer.first >= marks[-1]  # an order of events, whatever the machine's speed
    assert (answer.text, answer.tokens, answer.prompt_tokens) == ("a\u2028b" * 2, 2, 7)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"status": 503}, "answers HTTP 503 at http://.*/v1/chat/completions"),
        ({"kind": "application/json"}, "does not stream: it sent application/json"),
        ({"events": (TEXT, END)}, "reports no usage"),
        ({"events": (TEXT,)}, "ended its stream before"),
        ({"events": (TEXT, {"error": {"message": "no room"}})}, "failed: .*no room"),
        ({"events": ("text",)}, "streams something other"),
    ],
)
def test_a_faulty_server_is_named_with_its_fault(stub, fault, said):
    vars(stub).update(fault)
    with pytest.raises(SetupError, match=f"my.stub {said}"):
        measure(stub.url)


def test_a_refused_key_is_not_quoted(stub, monkeypatch):
    stub.key = "right"
    monkeypatch.setenv("TGI_EAGLE_API_KEY_MY_STUB", "secret")
    with pytest.raises(SetupError, match=r"HTTP 401.*TGI_EAGLE_API_KEY_MY_STUB") as refusal:
        measure(stub.url)
    assert "secret" not in str(refusal.value)


def test_a_text_that_ends_first_does_not_cover_the_picture(stub):
    def wait_if_picture():
        if stub.bodies[-1]["max_tokens"] == 1:
            time.sleep(0.05)

    stub.events = (wait_if_picture, TEXT, END, USAGE)
    pause = with_contender(stub.url, lambda each: measure_pause(each.client, REQUEST, 100))
    assert not pause.is_covered
    assert (stub.bodies[-2]["max_tokens"], stub.bodies[-2]["ignore_eos"]) == (100, True)


def test_a_pause_is_measured_on_a_server_that_refuses_ignore_eos(stub):
    stub.refuses = {"ignore_eos"}
    pause = with_contender(stub.url, lambda each: measure_pause(each.client, REQUEST, 100))
    (story,) = (body for body in stub.bodies if body["max_tokens"] == 100)  # of those it took
    assert "ignore_eos" not in story and pause.picture.text


def test_a_server_that_is_down_is_noticed_before_the_model_is_loaded(tmp_path):
    data = write_prompts(tmp_path / "prompts.jsonl", "llama", 1)
    flags = ("--model-id", tmp_path / "gone", "--data", data)
    result = run_command("bench", *flags, "--server", f"a=127.0.0.1:{free_port()}")
    assert result.returncode == 1
    assert result.stderr.startswith("error: a trial request: a does not answer at http://127.0.0.1")


def test_running_servers_are_contenders_in_every_case(zoo, server, stub, tmp_path):
    stub.key = "secret"
    result = run_command(
        *("bench", "--model-id", zoo.folder("gemma3"), "--draft", zoo.trained_draft("gemma3")),
        *("--data", write_prompts(tmp_path / "prompts.jsonl", "gemma3", 1), "--speculate", 4),
        *("--server", f"old={server.url}/v1/chat/completions", "--server", f"llama.cpp={stub.url}"),
        *("--max-new-tokens", 8, "--ignore-eos", "--streams", "1,2", "--rounds", 2),
        *("--pause", "--pause-tokens", 200, "--out", tmp_path),
        env={**os.environ, "TGI_EAGLE_API_KEY_LLAMA_CPP": "secret"},
    )
    assert result.returncode == 0, result.stderr
    assert "the client left" not in result.stderr
    written = (tmp_path / "bench.json").read_text()
    assert "secret" not in written + result.stdout + result.stderr
    figures = json.loads(written)
    for case in figures["cases"]:
        plain, _, old, other = case["results"].values()
        for name in ("text", "tokens", "prompt_tokens"):
            assert [a[name] for a in old["answers"]] == [a[name] for a in plain["answers"]]
        assert len(other["against"]["plain"]["whole_request"]["samples"]) == 2
        assert (other["tokens_per_step"], other["peak_memory_bytes"]) == (None, None)
    turns = {name: len(each["turns"]) for name, each in figures["pause"]["results"].items()}
    assert turns == {"plain": 2, "speculate 4": 2, "old": 2, "llama.cpp": 2}
    assert "Note: llama.cpp writes 2.0 tokens an answer, and plain 8.0" in result.stdout
    assert "2 streams: --speculate 4 against old: throughput" in result.stdout
