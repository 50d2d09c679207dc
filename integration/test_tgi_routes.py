"""TGI's shapes, headers and metrics on our router."""

import pytest
import text_generation
from text_generation.types import Message

from integration.support.asking import events, expected_text, inputs
from integration.support.processes import start_tiny_server
from tests.support.checkpoints import chat_parts, picture


def test_generate_whole_and_streamed(zoo, server):
    parts = [picture(4), "what?"]
    parameters = {"max_new_tokens": 24, "details": True, "top_n_tokens": 2, "grammar": None}
    body = {"inputs": inputs(parts), "parameters": parameters}
    response = server.http.post("/generate", json=body)
    reply, details = response.json(), response.json()["details"]
    assert reply["generated_text"] == expected_text(zoo.oracle("gemma3"), parts)
    assert [top[0]["id"] for top in details["top_tokens"]] == [t["id"] for t in details["tokens"]]
    assert server.http.post("/", json=body).json() == [reply]

    headers = response.headers
    assert (
        int(headers["x-generated-tokens"]) == details["generated_tokens"] == len(details["tokens"])
    )
    assert int(headers["x-compute-characters"]) == len(body["inputs"])
    phases = [int(headers[f"x-{phase}-time"]) for phase in ("validation", "queue", "inference")]
    assert 0 <= int(headers["x-total-time"]) - sum(phases) <= 3
    assert {"x-compute-type", "x-compute-time", "x-time-per-token"} <= headers.keys()

    for route in ("/generate_stream", "/"):
        with server.http.stream("POST", route, json=body | {"stream": True}) as response:
            streamed = events(response)
        assert response.headers["content-type"].startswith("text/event-stream")
        assert [event["token"] for event in streamed] == details["tokens"]
        assert streamed[-1]["generated_text"] == reply["generated_text"]
        assert streamed[-1]["details"]["speculation"] == details["speculation"]
        assert streamed[-1]["details"]["input_length"] == int(headers["x-prompt-tokens"])


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_tgis_client_can_chat(zoo, server):
    client = text_generation.Client(server.url, timeout=120)
    reply = client.chat([Message(role="user", content="a")], max_tokens=24, temperature=0)
    assert reply.choices[0].message.content == expected_text(zoo.oracle("gemma3"), ["a"])


def test_tokenize_counts_bytes_and_images_exactly(zoo, server):
    def tokenize(text):
        return server.http.post("/tokenize", json={"inputs": text}).json()

    oracle, text = zoo.oracle("gemma3"), "é in the" + "." * 600
    tokens = tokenize(text)
    assert [token["id"] for token in tokens] == oracle.tokenizer.encode(text)
    spans = [(token["text"], token["start"], token["stop"]) for token in tokens[:5]]
    assert spans == [("", 0, 0), ("é", 0, 2), ("é", 0, 2), (" ", 2, 3), ("in", 3, 5)]
    with_images = [token["id"] for token in tokenize(inputs(chat_parts(2)))]
    assert with_images == oracle.inputs(chat_parts(2))["input_ids"][0].tolist()


def test_info_health_and_unknown_routes(zoo, server):
    info = server.http.get("/info").json()
    assert (info["model_id"], info["speculate"]) == (str(zoo.folder("gemma3")), 4)
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (511, 512)
    assert [server.http.get(route).status_code for route in ("/", "/ping", "/health")] == [200] * 3
    assert server.http.get("/nothing").json() == {"error": "Not Found", "error_type": "validation"}


def test_info_says_that_tgis_variable_has_quantised_the_model(zoo, monkeypatch):
    monkeypatch.setenv("QUANTIZE", "int8")
    with start_tiny_server(zoo, "gemma3") as server:
        assert server.http.get("/info").json()["precision"] == "int8"
        assert server.http.post("/generate", json={"inputs": inputs(chat_parts(1))}).is_success


def test_metrics_tell_what_happened(server):
    watched = {
        "requests": ("tgi_request_count", {}),
        "successes": ("tgi_request_success", {}),
        "refusals": ("tgi_request_failure", {"err": "validation"}),
        "tokens": ("tgi_request_generated_tokens_sum", {}),
        "decodes": ("tgi_batch_inference_success", {"method": "decode"}),
        "skipped": ("tgi_request_skipped_tokens_sum", {}),
        "steps": ("tgi_eagle_tree_nodes_count", {"prompt": "image"}),
        "text steps": ("tgi_eagle_tree_nodes_count", {"prompt": "text"}),
        "drafted": ("tgi_eagle_tree_nodes_sum", {}),
        "accepted": ("tgi_eagle_depth_accepted_total", {}),
    }

    def read():
        return {key: server.metric(name, **labels) for key, (name, labels) in watched.items()}

    before = read()
    body = {"inputs": inputs(chat_parts(1)), "parameters": {"max_new_tokens": 30, "details": True}}
    details = server.http.post("/generate", json=body).json()["details"]
    server.http.post("/generate", json={})
    counts = details["speculation"]
    gains = {key: value - before[key] for key, value in read().items()}
    assert 1 <= gains.pop("decodes") <= counts["steps"]  # each is a burst of steps
    assert gains == {
        **{"requests": 2, "successes": 1, "refusals": 1, "tokens": details["generated_tokens"]},
        **{"skipped": counts["accepted"], "text steps": 0, **counts},
    }
    for seed, penalty in enumerate([1.0] * 8 + [10.0]):  # for deep hits, and then for misses
        parameters = {"max_new_tokens": 40, "repetition_penalty": penalty}
        body = {"inputs": inputs(chat_parts(1, seed)), "parameters": parameters}
        server.http.post("/generate", json=body).raise_for_status()
    reached = [server.metric("tgi_eagle_depth_drafted_total", depth=depth) for depth in "12"]
    accepted = [server.metric("tgi_eagle_depth_accepted_total", depth=depth) for depth in "12"]
    assert reached[0] > accepted[0] > accepted[1] > 0 and reached[1] >= accepted[1]
    assert server.metric("tgi_queue_size") == server.metric("tgi_eagle_cache_used_tokens") == 0
