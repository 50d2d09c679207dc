"""What an operator sees of each request."""

import re
from importlib.metadata import version

import pytest

from integration.support.asking import chat, chat_body
from integration.support.processes import run_command, wait_until
from tests.support.checkpoints import chat_parts

SECRET = "my-private-words"


def logged(server, act):
    """The result of `act`, and its request's line."""
    server.http.get("/health")  # by now, every earlier request has been logged
    start = len(server.log.read_text())
    result = act()
    line = wait_until(lambda: re.search(r"\w+ POST .*\n", server.log.read_text()[start:])).group()
    assert SECRET not in server.log.read_text()
    return result, line


def test_an_answer_is_logged_and_counted_with_its_tokens_times_and_tau(server):
    names = ("time_to_first_token", "inter_token_latency")

    def counts():
        return [server.metric(f"tgi_eagle_{name}_seconds_count") for name in names]

    before = counts()
    reply, line = logged(server, lambda: chat(server, [*chat_parts(1), SECRET]))
    facts, usage = dict(re.findall(r"(\w+)=(\S+)", line)), reply.usage
    assert line.startswith("INFO POST /v1/chat/completions status=200 ")
    assert int(facts["prompt_tokens"]) == usage.prompt_tokens
    assert int(facts["generated_tokens"]) == usage.completion_tokens
    assert facts["tau"] == f"{1 + reply.speculation['accepted'] / reply.speculation['steps']:.2f}"
    assert 0 < float(facts["first_token"][:-1]) <= float(facts["total"][:-1])
    assert counts() == [before[0] + 1, before[1] + usage.completion_tokens - 1]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/chat/completions", chat_body(SECRET, n=9), "9 choices exceed the limit of 8"),
        ("/v1/chat/completions", chat_body([{"type": SECRET}]), "`messages.0.content.0`: union"),
        ("/v1/chat/completions", chat_body(logit_bias={SECRET: 1}), "must be a token id"),
        (
            "/v1/chat/completions",
            chat_body(response_format={"type": "regex", "value": f"({SECRET}"}),
            "the grammar cannot be used",
        ),
        (
            "/v1/chat/completions",
            chat_body(response_format={"type": "regex", "value": SECRET * 100_000}),
            "the grammar cannot be used (limit of 1,000,000 characters)",
        ),
        ("/generate", {"inputs": "a", "parameters": {"adapter_id": SECRET}}, "no such adapter"),
        (f"/{SECRET}", {}, "(no such route) status=404"),
    ],
)
def test_a_refusal_is_logged_with_its_cause_and_none_of_its_text(server, route, body, cause):
    response, line = logged(server, lambda: server.http.post(route, json=body))
    assert line.startswith("WARNING")
    assert f"status={response.status_code}" in line and cause in line


def test_the_command_tells_its_version():
    assert run_command("--version").stdout == f"tgi-eagle {version('tgi-eagle')}\n"
