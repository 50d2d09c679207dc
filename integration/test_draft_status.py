"""`store`, and what `/info` and the metrics say of the draft and of learning."""

import asyncio
from dataclasses import asdict

import pytest

from integration.support.held_router import held_engine, router
from integration.support.learning_double import learning_router
from integration.support.processes import http_client, metric
from router_adapter.jobs import Job
from router_adapter.messages import write_check
from tests.support.driving import make_engine, make_request, trained_drafter
from tgi_eagle.engine.request import Watermark
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.shard.metrics import serve_metrics
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

STATUS = LearningStatus("training", 2, 30, 5 << 30, 1, 900, 1.75, 4, 3)
NAME = 'a "draft"\n\\ of <b>mine</b>'
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "n": 2}
GENERATE = {"inputs": "a", "parameters": {"max_new_tokens": 2}}
BEST_OF = {"inputs": "a", "parameters": {"max_new_tokens": 2, "best_of": 2, "do_sample": True}}
ROUTES = [  # with a body, and its answers
    ("/v1/chat/completions", CHAT, 2),
    ("/v1/chat/completions", CHAT | {"stream": True}, 2),
    ("/v1/completions", {"prompt": ["a", [100, 101]], "max_tokens": 2, "n": 2}, 4),
    ("/v1/responses", {"input": "a", "max_output_tokens": 2}, 1),
    ("/generate", BEST_OF, 2),
    ("/generate_stream", GENERATE, 1),
    ("/", GENERATE, 1),
    ("/", GENERATE | {"stream": True}, 1),
]


@pytest.fixture(scope="module")
def learning(zoo):
    with learning_router(zoo, STATUS) as parts:
        yield parts


def stored(learning, path, body):
    _, http, learner = learning
    learner.added.clear()
    assert http.post(path, json=body).status_code == 200
    return [request.store for request in learner.added]


@pytest.mark.parametrize(("path", "body", "answers"), ROUTES)
def test_store_reaches_every_answer_of_a_request(learning, path, body, answers):
    assert stored(learning, path, body | {"store": False}) == [False] * answers
    for consent in ({}, {"store": True}, {"store": None}):
        assert stored(learning, path, body | consent) == [True] * answers


def test_a_no_is_heard_in_any_spelling_and_in_tgis_parameters(learning):
    for no in ("false", 0):
        assert stored(learning, "/generate", GENERATE | {"store": no}) == [False]
    body = {"inputs": "a", "store": True, "parameters": {"max_new_tokens": 2, "store": False}}
    assert stored(learning, "/generate", body) == [False]


def test_a_response_says_whether_it_may_be_stored(learning, server):
    body = {"input": "a", "max_output_tokens": 2}
    assert learning[1].post("/v1/responses", json=body).json()["store"] is True
    assert learning[1].post("/v1/responses", json=body | {"store": False}).json()["store"] is False
    assert server.http.post("/v1/responses", json=body | {"store": True}).json()["store"] is False


def test_the_oldest_shard_is_sent_a_request_that_opts_out():
    assert write_check(Job(prompt=["a"], store=False), shard_revision=0).options.no_store


def test_tgis_health_probe_is_not_stored(zoo):
    engine = make_engine(zoo.target("gemma3"))
    reader, prompt = (
        RequestReader(engine, Watermark(0.5, 2)),
        make_request(engine.target, ["a"]).prompt,
    )
    stopping = v3.StoppingCriteriaParameters(max_new_tokens=1)
    for request_id, store in ((0, True), (2**64 - 1, False)):
        message = v3.Request(id=request_id, stopping_parameters=stopping)
        assert reader.read(message, eagle.Options(), prompt).store is store


def test_info_and_both_ports_of_metrics_follow_a_swap(zoo, learning):
    engine, http, _ = learning
    assert http.get("/info").json()["draft"] == "first"
    engine.swap_drafter(trained_drafter(zoo, "gemma3"), NAME)
    engine.statistics.draft_refusals += 2
    assert http.get("/info").json()["draft_history"][-1]["tokens_per_step"] is None
    assert "tgi_eagle_tokens_per_step" not in http.get("/metrics").text
    port = serve_metrics(engine, "127.0.0.1", 0, lambda: STATUS)

    body = CHAT | {"n": 1, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    counts = http.post("/v1/chat/completions", json=body).json()["speculation"]
    tau = 1 + counts["accepted"] / counts["steps"]
    assert tau > 1
    info = http.get("/info").json()
    assert (info["draft"], info["draft_swaps"], info["draft_refusals"]) == (NAME, 1, 2)
    assert info["learning"] == asdict(STATUS)
    first, *_, last = info["draft_history"]
    assert (first["draft"], first["swaps"]) == ("first", 0)
    assert last.pop("time") >= first["time"]
    expected = {"draft": NAME, "swaps": 1, "learnt_tokens": 900, "steps": counts["steps"]}
    assert last == expected | {"tokens_per_step": round(tau, 4)}

    with http_client(f"http://127.0.0.1:{port}") as shards_own:
        expositions = [client.get("/metrics").text for client in (http, shards_own)]
    for text in expositions:
        assert metric(text, "tgi_eagle_draft_info") == 1
        assert metric(text, "tgi_eagle_draft_info", draft=NAME) == 1
        assert metric(text, "tgi_eagle_learn_state") == 1
        assert metric(text, "tgi_eagle_learn_state", state="training") == 1
        values = {"draft_swaps_total": 1, "draft_refusals_total": 2, "tokens_per_step": tau}
        values |= {"learning": 1, "learn_stored_bytes": 5 << 30, "learn_learnt_tokens": 900}
        values |= {"learn_held_out_tokens_per_step": 1.75, "learn_promotions_total": 3}
        assert {name: metric(text, f"tgi_eagle_{name}") for name in values} == values


def test_a_server_that_does_not_learn_says_so(server):
    assert server.http.get("/info").json()["learning"] is None
    exposition = server.http.get("/metrics").text
    assert "\ntgi_eagle_learning 0.0" in exposition
    assert "tgi_eagle_learn_" not in exposition


def test_info_keeps_its_last_word_while_the_shard_is_away(zoo):
    engine = held_engine(zoo.target("gemma3"))

    async def scenario():
        async with router(engine) as (client, batcher):
            engine.draft_name = "later"
            info = (await client.get("/info")).json()
            assert info["draft"] == "later"
            with batcher.attached(batcher.shard):
                pass  # which leaves it with no shard
            assert (await client.get("/health")).status_code == 503
            assert (await client.get("/info")).json() == info

    asyncio.run(scenario())
