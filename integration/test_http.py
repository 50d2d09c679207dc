"""`tgi-eagle serve` with tiny models, through the openai client and plain HTTP."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from integration.support.processes import start_server, wait_until
from tests.support.checkpoints import FAMILIES, VISION_FAMILIES, chat_parts, picture
from tests.support.zoo import data_uri, openai_messages

FAMILY = "gemma3"


def serve(zoo, family, *flags):
    return start_server(
        "--model-id", zoo.folder(family), "--draft", zoo.trained_draft(family), *flags
    )


@pytest.fixture(scope="module")
def server(zoo):
    with serve(zoo, FAMILY, "--max-batch-total-tokens", 512) as server:
        yield server


def chat(server, parts, **options):
    options = {"max_tokens": 24, "temperature": 0} | options
    return server.openai.chat.completions.create(
        model="tgi", messages=openai_messages(parts), **options
    )


def streamed_text(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def events(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]


def expected_text(zoo, family, parts):
    oracle = zoo.oracle(family)
    return oracle.tokenizer.decode(oracle.greedy(parts, 24), skip_special_tokens=True)


def assert_chat_equals_transformers(zoo, family, server):
    parts = chat_parts(2 if family in VISION_FAMILIES else 0)
    whole = chat(server, parts)
    assert whole.choices[0].message.content == expected_text(zoo, family, parts)
    assert whole.usage.prompt_tokens == zoo.oracle(family).inputs(parts)["input_ids"].shape[1]
    counts = whole.speculation
    assert counts["drafted"] >= counts["accepted"] > 0
    assert whole.usage.completion_tokens == 1 + counts["steps"] + counts["accepted"]

    chunks = list(chat(server, parts, stream=True, stream_options={"include_usage": True}))
    assert streamed_text(chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (chunks[-2].speculation, chunks[-1].usage) == (counts, whole.usage)


def test_chat_equals_transformers(zoo, server):
    assert server.http.get("/health").status_code == 200
    assert_chat_equals_transformers(zoo, FAMILY, server)


@pytest.mark.parametrize(
    ("family", "ending"),
    list(zip(sorted({*FAMILIES} - {FAMILY}), ["SIGTERM", "SIGKILL", "shard dies"], strict=True)),
)
def test_other_families_serve_and_every_ending_leaves_nothing_behind(zoo, family, ending):
    with serve(zoo, family) as server:
        assert_chat_equals_transformers(zoo, family, server)
        if ending == "SIGTERM":
            stream = chat(server, ["a"], max_tokens=300, stream=True)
            server.process.terminate()
            assert list(stream)[-1].choices[0].finish_reason
        elif ending == "SIGKILL":
            server.process.kill()
        else:
            server.shard_process.kill()
        expected = {"SIGTERM": 0, "SIGKILL": -signal.SIGKILL, "shard dies": 1}[ending]
        assert server.process.wait(60) == expected
        shard = server.shard_process
        wait_until(lambda: not shard.is_running() or shard.status() == "zombie")
        assert not server.shard.path.exists()
        assert ("the shard ended with signal 9" in server.log.read_text()) == (expected == 1)


def test_concurrent_requests_equal_solo_ones_with_the_draft_on_or_off(server):
    def ask(seed, speculate):
        options = {"temperature": seed % 2, "seed": seed, "extra_body": {"speculate": speculate}}
        reply = chat(server, chat_parts(seed % 3, seed), logprobs=True, **options)
        assert bool(reply.speculation["drafted"]) == bool(speculate)
        return reply.choices[0]

    solo = [ask(seed, 0) for seed in range(12)]
    with ThreadPoolExecutor(12) as clients:
        assert list(clients.map(ask, range(12), [4, 2, 0] * 4)) == solo
    assert server.shard.is_idle()


def test_unseeded_requests_differ_and_openai_penalties_apply(server):
    def text(**options):
        return chat(server, ["a"], **options).choices[0].message.content

    assert text(temperature=1) != text(temperature=1)
    assert text(frequency_penalty=2) != text() != text(presence_penalty=2)


def test_chat_leaves_the_stop_sequence_out(server):
    options = {"temperature": 1, "seed": 3, "max_tokens": 60}
    text = chat(server, ["a"], **options).choices[0].message.content
    stop = text[10:13]
    choice = chat(server, ["a"], stop=stop, **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    streamed = streamed_text(chat(server, ["a"], stop=[stop], stream=True, **options))
    assert streamed == choice.message.content


def test_generate_whole_and_streamed(zoo, server):
    image = picture(4)
    body = {
        "inputs": f"user:\n![]({data_uri(image)})what?<end_of_turn>model:",
        "parameters": {"max_new_tokens": 24, "details": True, "top_n_tokens": 2, "grammar": None},
    }
    reply = server.http.post("/generate", json=body).json()
    details = reply["details"]
    assert reply["generated_text"] == expected_text(zoo, FAMILY, [image, "what?"])
    assert details["generated_tokens"] == len(details["tokens"])
    assert [top[0]["id"] for top in details["top_tokens"]] == [t["id"] for t in details["tokens"]]

    with server.http.stream("POST", "/generate_stream", json=body) as response:
        streamed = events(response)
    assert [event["token"] for event in streamed] == details["tokens"]
    assert streamed[-1]["generated_text"] == reply["generated_text"]
    assert streamed[-1]["details"]["speculation"] == details["speculation"]


def test_without_a_cap_an_answer_may_fill_the_context(server):
    reply = chat(server, ["a" * 490], max_tokens=openai.omit)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_markup_in_a_text_part_stays_text(zoo, server):
    parts = [f"![]({data_uri(picture(0, (1, 1)))})"]
    tokens = zoo.oracle(FAMILY).inputs(parts)["input_ids"].shape[1]
    assert chat(server, parts).usage.prompt_tokens == tokens


def chat_body(content="a", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def image_part(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chat_body(tools=[]), "`tools` is not supported"),
        (chat_body(n=2), "`n`"),
        (chat_body(temperature=float("nan")), "`temperature`"),
        (chat_body(temperature=1e300), "`temperature`"),
        (chat_body(temperature=1e-300), "`temperature`"),
        (chat_body(max_tokens=10**30), "`max_tokens`"),
        (chat_body(max_tokens=600), "limit of 512 total tokens"),
        (chat_body(max_tokens=600, stream=True), "limit of 512 total tokens"),
        (chat_body(speculate=5), "from 0 to the server's 4"),
        (chat_body(stop=[""]), "`stop.0`"),
        (chat_body(top_logprobs=2), "needs `logprobs`"),
        (chat_body("\ud800"), "surrogate"),
        (chat_body(image_part("file:///picture.png")), "image 1 must be a base64 data URI"),
        (chat_body(image_part("data:image/png;base64,%%")), "image 1 is not valid base64"),
        (chat_body(image_part(data_uri(b"text"))), "image 1 cannot be used"),
        ({"messages": []}, "`messages`"),
        ({"inputs": "a", "parameters": {"watermark": True}}, "`parameters.watermark`"),
        ({"inputs": "a", "parameters": {"temperature": 0}}, "`parameters.temperature`"),
        ({"inputs": "a", "parameters": {"adapter_id": "x"}}, "`parameters.adapter_id` is not"),
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_name(server, body, message):
    route = "/generate" if isinstance(body, bytes) or "inputs" in body else "/v1/chat/completions"
    response = server.http.post(
        route, content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert message in response.json()["error"]


def test_an_oversized_body_is_refused(server):
    response = server.http.post("/generate", content=b" " * (33 << 20))
    assert (response.status_code, "32 MiB" in response.text) == (413, True)
