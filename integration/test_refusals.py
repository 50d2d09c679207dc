"""Bad input and each limit get a 4xx that names the cause."""

import json
import struct
import zlib

import pytest

from integration.support.asking import TOOL, chat, chat_body, error_message, image_parts
from integration.support.processes import start_tiny_server
from tests.support.checkpoints import picture
from tests.support.zoo import data_uri


def declaring(width, height):
    """A small PNG whose header claims another size."""
    data = picture(0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def generate_body(**parameters):
    return {"inputs": "a", "parameters": parameters}


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def refusal(server, body, route=None, **options):
    if route is None:
        route = "/v1/chat/completions" if isinstance(body, dict) and "messages" in body else "/"
        route = "/v1/completions" if isinstance(body, dict) and "prompt" in body else route
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = server.http.post(route, content=content, **options)
    return response.status_code, response.json()["error_type"], error_message(response)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chat_body(logit_bias={"cat": 2}), "`logit_bias`: each key must be a token id"),
        (chat_body(logit_bias={"1": "2"}), "`logit_bias`: each bias must be a number"),
        (chat_body(logit_bias={"9999": 2}), "`logit_bias` has the token id 9999"),
        (chat_body(stop_token_ids=[9999]), "`stop_token_ids` has the token id 9999"),
        (chat_body(min_tokens=9, max_tokens=8), "`min_tokens` is 9, and the answer may have 8"),
        (chat_body(min_tokens=1, max_tokens=0), "`min_tokens` is 1, and the answer may have 0"),
        (chat_body(min_tokens=600), "limit of 512 total tokens"),
        (chat_body(max_tokens=2.5), "`max_tokens`"),
        (chat_body(min_p=2), "`min_p`"),
        (chat_body(continue_final_message=True, add_generation_prompt=True), "disagree"),
        (chat_body(chat_template_kwargs={"tokenize": True}), "cannot set `tokenize`"),
        (chat_body(use_beam_search=True), "`use_beam_search` is not supported"),
        (chat_body(guided_choice=["a"]), "`guided_choice` is not supported"),
        (chat_body(max_new_tokens=5), "`max_new_tokens` is not supported"),
        (chat_body(text={"format": {"type": "json_object"}}), "`text` is not supported"),
        ({"inputs": "a", "add_special_tokens": False}, "`add_special_tokens` is not supported"),
        (generate_body(max_tokens=5), "`max_tokens` is not supported"),
        ({"inputs": "a", "temperature": 0.5}, "`temperature` is not supported"),
        (chat_body(n=9), "limit of 8 (--max-best-of)"),
        (chat_body(temperature=float("nan")), "`temperature`"),
        (chat_body(temperature=1e308), "`temperature` must be at most 3.4e+38, not 1e+308"),
        (chat_body(temperature=1e-300), "`temperature` must be at least 1.2e-38, not 1e-300"),
        (chat_body(max_tokens=10**30), "`max_tokens`"),
        (chat_body(max_tokens=600), "limit of 512 total tokens (--max-total-tokens)"),
        (chat_body(max_tokens=600, stream=True), "limit of 512 total tokens"),
        (chat_body("a" * 600), "limit of 511 (--max-input-tokens)"),
        (chat_body(speculate=5), "from 0 to the server's 4"),
        (chat_body(stop=["a" * 1001]), "`stop.0`"),
        (chat_body(stop=["a"] * 17), "limit of 16 (--max-stop-sequences)"),
        (chat_body(top_logprobs=2), "needs `logprobs`"),
        (chat_body(top_logprobs=21, logprobs=True), "limit of 20 (--max-top-n-tokens)"),
        (chat_body("\ud800"), "surrogate"),
        (chat_body(None), "needs `content`"),
        (chat_body(response_format={"type": "json_schema"}), "takes json_schema"),
        (chat_body(response_format={"type": "json", "value": nested(500)}), "grammar cannot be"),
        (chat_body(response_format={"type": "json", "value": {"const": "\ud800"}}), "surrogate"),
        (chat_body(image_parts("file:///picture.png")), "image 1 must be a data URI, or an http"),
        (chat_body(image_parts("data:image/png;base64,%%")), "image 1 is not valid base64"),
        (chat_body(image_parts("data:;base64,AA==AAAA")), "image 1 is not valid base64"),
        (chat_body(image_parts("data:;base64,AAAAA")), "image 1 is not valid base64"),
        (chat_body(image_parts("data:image/png;base64,")), "image 1 cannot be used"),
        (chat_body(image_parts(data_uri(picture(0)), data_uri(b"text"))), "image 2 cannot be used"),
        (
            chat_body(image_parts(data_uri(picture(0)[:200]))),
            "image 1 cannot be used: it is damaged",
        ),
        (chat_body(image_parts(data_uri(declaring(50_000, 50_000)))), "limit of 70,000,000 pixels"),
        (chat_body(image_parts(*["data:"] * 65)), "65 images exceed the limit of 64"),
        ({"messages": []}, "`messages`"),
        ({"prompt": ["a"] * 17}, "limit of 16 (--max-client-batch-size)"),
        ({"prompt": [[1, "a"]]}, "`prompt.0.ids.1`"),
        ({"prompt": [[]]}, "`prompt.0.ids`"),
        ({"prompt": [1, 9999]}, "token id 9999 is outside the model's vocabulary"),
        ({"prompt": "a", "suffix": "b"}, "`suffix` is not supported"),
        ({"prompt": "a", "n": 3, "best_of": 2}, "`best_of` must be at least `n`"),
        (generate_body(temperature=0), "`parameters.temperature`"),
        (generate_body(adapter_id="x"), "there is no adapter"),
        (generate_body(best_of=2), "needs sampling"),
        (generate_body(best_of=2, do_sample=True) | {"stream": True}, "`best_of` is not supported"),
        (generate_body(grammar={"type": "regex", "value": "("}), "the grammar cannot be used"),
        (
            {"inputs": f"![]({data_uri(picture(0))})", "parameters": {"truncate": 9}},
            "through image",
        ),
        (b"{", "not valid JSON"),
        (b"[" * 40_000, "not valid JSON"),
        (b"[" * 100_000, "limit of 50,000 JSON objects and arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_name(server, body, message):
    status, error_type, error = refusal(server, body)
    assert (status, error_type) == (422, "validation")
    assert message in error


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tools": [TOOL, TOOL]},
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}},
        {"tools": [TOOL], "response_format": {"type": "json_object"}},
    ],
)
def test_tools_that_make_no_sense(server, fields):
    assert refusal(server, chat_body(**fields))[:2] == (422, "tool_error")


@pytest.mark.parametrize("declared", [True, False])
def test_an_oversized_body_is_refused(server, declared):
    pieces = [b" " * (1 << 20)] * 33
    response = server.http.post("/generate", content=b"".join(pieces) if declared else iter(pieces))
    assert (response.status_code, "--payload-limit" in response.text) == (413, True)


def test_odd_but_valid_input_is_served(server):
    assert chat(server, [picture(0, (4032, 3024), "JPEG")]).usage.completion_tokens > 0
    body = generate_body(seed=2**64 - 1, do_sample=True, max_new_tokens=2, details=True)
    assert server.http.post("/generate", json=body).json()["details"]["seed"] == 2**64 - 1


def test_an_operators_key_origins_and_limits(zoo):
    flags = ("--api-key", "Sésame", "--cors-allow-origin", "https://app.example")
    flags += ("--max-input-tokens", 20, "--max-total-tokens", 30, "--payload-limit", 500)
    flags += ("--disable-grammar-support", "--image-fetch-seconds", 0, "--no-prefix-caching")
    with start_tiny_server(zoo, "gemma3", *flags) as server:
        key, body = {"Authorization": "Bearer Sésame".encode()}, {"inputs": "a" * 19}
        for wrong in ({}, {"Authorization": "Bearer sésame".encode()}, {"Authorization": "x"}):
            assert server.http.post("/generate", json=body, headers=wrong).status_code == 401
        for _ in range(2):
            assert server.http.post("/generate", json=body, headers=key).status_code == 200
        assert server.is_healthy()
        assert server.metric("tgi_eagle_reused_prompt_tokens_total") == 0

        for bad, flag in (
            ({"inputs": "a" * 20}, "--max-input-tokens"),
            (generate_body(max_new_tokens=29), "--max-total-tokens"),
            ({"inputs": "a" * 500}, "--payload-limit"),
            (chat_body(tools=[TOOL]), "--disable-grammar-support"),
            (chat_body(image_parts(f"{server.url}/info")), "fetches no URLs"),
        ):
            assert flag in refusal(server, bad, headers=key)[2]

        for origin, allowed in (("https://app.example",) * 2, ("https://other.example", None)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            asking["Access-Control-Request-Headers"] = "authorization"
            for response in (
                server.http.options("/generate", headers=asking),
                server.http.post("/generate", headers={"Origin": origin}),
            ):
                assert response.headers.get("Access-Control-Allow-Origin") == allowed
        assert "Sésame" not in server.log.read_text()


def test_video_is_refused_by_name(server):
    part = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    response = server.http.post("/v1/chat/completions", json=chat_body([part]))
    assert (response.status_code, "video is not supported" in error_message(response)) == (
        422,
        True,
    )
