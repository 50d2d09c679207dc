"""No grammar harms the shard or another request, whichever router brings it."""

import json
import re
from itertools import count

import jsonschema
import psutil
import pytest

from integration.support.asking import chat_body, error_message
from integration.support.guards import unharmed
from integration.support.processes import start_shard, wait_until
from integration.support.strict_router import StrictRouter
from tests.support.grammars import RUNAWAY, has_ended
from tgi_eagle.wire import generate_pb2 as v3

_ids = count(1 << 40)  # far from those of the server's own router


def chained_refs(links, nesting=0):
    definitions = {f"d{links}": {"type": "null"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/d{link + 1}"}
        for _ in range(nesting):
            schema = {"items": schema}
        definitions[f"d{link}"] = schema
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def doubling_refs(levels):
    """A `$ref` with a sibling is copied out, so each level is twice the size of the next."""
    definitions = {f"d{levels}": {}}
    for level in range(levels):
        inner = {"$ref": f"#/$defs/d{level + 1}", "type": "object"}
        definitions[f"d{level}"] = {"type": "object", "properties": {"a": inner, "b": inner}}
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def crossed_choices(pairs):
    choices = [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(pairs)]
    return {"type": "object", "allOf": choices}


HOSTILE = {
    "nested-refs": ("json", json.dumps(chained_refs(20, nesting=100)), "nested too deeply"),
    "chained-refs": ("json", json.dumps(chained_refs(2500)), "nested too deeply"),
    "doubling-refs": ("json", json.dumps(doubling_refs(40)), "the limit of"),
    "crossed-choices": ("json", json.dumps(crossed_choices(40)), "too large"),
    "nested-groups": ("regex", "(" * 50_000 + ")" * 50_000, "nested"),
    "runaway": ("regex", RUNAWAY, "the limit of"),
}
LATE_RUNAWAY = "[0-9]{5}" + RUNAWAY


def generate(server, notation, source):
    parameters = {"grammar": {"type": notation, "value": source}, "max_new_tokens": 200}
    return server.http.post("/generate", json={"inputs": "a", "parameters": parameters})


def answer_processes(server):
    (first,) = server.shard_process.children()
    return set(first.children(recursive=True)) - set(first.children())


def grammar_request(notation, source):
    kind = v3.GRAMMAR_TYPE_JSON if notation == "json" else v3.GRAMMAR_TYPE_REGEX
    return v3.Request(
        id=next(_ids),
        inputs="a",
        parameters=v3.NextTokenChooserParameters(grammar=source, grammar_type=kind),
        stopping_parameters=v3.StoppingCriteriaParameters(max_new_tokens=24),
    )


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_grammar_is_refused(server, name):
    notation, source, cause = HOSTILE[name]
    with unharmed(server):
        response = generate(server, notation, source)
    assert response.status_code == 422
    assert re.match(f"the grammar cannot be used: .*{cause}", error_message(response))


def test_a_hostile_tool_is_refused(server):
    function = {"name": "f", "parameters": chained_refs(20, nesting=100)}
    with unharmed(server):
        body = chat_body(tools=[{"type": "function", "function": function}])
        response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 422
    assert "nested too deeply" in error_message(response)


def test_a_grammar_that_runs_away_midway_ends_its_own_answer(server):
    with unharmed(server):
        response = generate(server, "regex", LATE_RUNAWAY)
    assert response.status_code == 424
    assert re.search("the grammar cannot be used: .*the limit of", error_message(response))


def test_hostile_grammars_sent_straight_to_prefill_end_alone(server):
    """TGI's router asks nothing beforehand."""
    hostile = [grammar_request(notation, source) for notation, source, _ in HOSTILE.values()]
    late, sound = grammar_request("regex", LATE_RUNAWAY), grammar_request("regex", "[0-9]{20}")
    router = StrictRouter(server.shard)
    with unharmed(server):
        router.drain(router.prefill(next(_ids), [*hostile, late, sound]))
    assert [router.endings[request.id].text for request in hostile] == [""] * len(hostile)
    assert re.fullmatch("[0-9]{20}", router.endings[sound.id].text)
    for request in [*hostile, late]:
        failure = f"Request {request.id} failed: .the grammar cannot be used"
        assert re.search(failure, server.log.read_text())
    wait_until(lambda: not answer_processes(server), 20)


def test_500_optional_properties_are_served(server):
    properties = {f"p{i}": {"type": "boolean"} for i in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    schema["required"] = ["p499"]
    with unharmed(server):
        response = generate(server, "json", json.dumps(schema))
    jsonschema.validate(json.loads(response.json()["generated_text"]), schema)


def test_many_grammars_leave_few_processes(server):
    with unharmed(server):
        for length in range(1, 41):
            assert generate(server, "regex", f"a|b{{{length}}}").status_code == 200
    wait_until(lambda: len(server.shard_process.children(recursive=True)) <= 1 + 32, 20)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True, "maxItems": 0}),
        ("format", {"type": "string", "format": "path", "maxLength": 2}),
    ],
)
def test_a_tool_is_relaxed_unless_it_is_strict(server, keyword, schema):
    parameters = {"properties": {"x": schema}, "required": ["x"], "additionalProperties": False}

    def call(strict):
        function = {"name": "f", "parameters": parameters, "strict": strict}
        tools = [{"type": "function", "function": function}]
        body = chat_body(tools=tools, tool_choice="required", max_tokens=80, temperature=0)
        return server.http.post("/v1/chat/completions", json=body)

    (made,) = call(strict=None).json()["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(made["function"]["arguments"]), parameters)
    refusal = call(strict=True)
    assert refusal.status_code == 422
    assert f"tool `f`: `{keyword}` at #/properties/x" in error_message(refusal)


def test_a_response_format_is_relaxed_only_if_it_says_so(server):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 0}

    def ask(**fields):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema, **fields}}
        return server.http.post("/v1/chat/completions", json=chat_body(response_format=wanted))

    assert ask(strict=False).json()["choices"][0]["message"]["content"] == "[]"
    assert "`uniqueItems`" in error_message(ask())


def test_workers_end_with_a_killed_shard(zoo):
    with start_shard(zoo.folder("llama"), "--draft", "none") as shard:
        StrictRouter(shard).prefill(1, [grammar_request("regex", "[0-9]{20}")])
        parent = psutil.Process(shard.process.pid)
        wait_until(lambda: len(parent.children(recursive=True)) >= 3, 20)  # Prefill need not wait
        first, *others = parent.children(recursive=True)
        assert len(others) == 2  # the grammar's and the answer's
        for worker in others:
            worker.suspend()  # as deaf to its socket as one that llguidance keeps busy
        shard.process.kill()
        wait_until(lambda: all(map(has_ended, [first, *others])), 20)


def test_a_cancelled_answer_leaves_no_process(server):
    router, batch_id = StrictRouter(server.shard), next(_ids)
    router.prefill(batch_id, [grammar_request("regex", "[0-9]{20}")])
    wait_until(lambda: answer_processes(server), 20)
    router.v3.FilterBatch(v3.FilterBatchRequest(batch_id=batch_id))
    wait_until(lambda: not answer_processes(server), 20)
