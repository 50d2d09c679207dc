"""Grammars hold the answer to their form, and speculation goes on beneath them."""

import json
import re
import threading
from itertools import cycle

import jsonschema
import pytest

from router_adapter.routes.tools import CallReader, Tool, call_grammar
from tests.support.checkpoints import TOKEN
from tests.support.driving import (
    ScriptedDrafter,
    admit,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
)
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine import grammar as grammar_module
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.engine.request import FinishReason

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{2,6}$"},
        "legs": {"$ref": "#/$defs/count"},
        "tags": {"type": "array", "items": {"enum": ["wild", "é"]}, "maxItems": 2},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": 0, "maximum": 8}},
}


@pytest.fixture
def compiler(zoo):
    return GrammarCompiler(zoo.target("llama"))


def constrained(zoo, grammar, **sampling):
    target = zoo.target("llama")
    return make_request(target, ["?"], 120, ignore_eos=False, grammar=grammar, sampling=sampling)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5}, {"top_p": 0.9, "typical_p": 0.8}])
def test_json_is_valid_and_equals_plain_though_the_draft_proposes_illegal_tokens(
    zoo, compiler, sampling
):
    request = constrained(zoo, compiler.compile("json", json.dumps(SCHEMA)), **sampling)
    plain = answer(make_engine(zoo.target("llama")), request)
    jsonschema.validate(json.loads(plain.text), SCHEMA)
    assert plain.finish_reason == FinishReason.EOS_TOKEN

    plain.context.tokens += [TOKEN["a"]] * 6  # for the draft to propose after the end
    drafted = answer(
        make_engine(zoo.target("llama"), ScriptedDrafter([plain], cycle(range(7)))), request
    )
    assert_same_answer(drafted, plain)
    assert drafted.stats.accepted > drafted.stats.steps


def test_greedy_choice_under_a_regex_is_that_of_transformers(zoo, compiler):
    request = constrained(zoo, compiler.compile("regex", r"\d{12}"))
    digits = [TOKEN[digit] for digit in "0123456789"]
    expected = zoo.oracle("llama").greedy(["?"], 12, prefix_allowed_tokens_fn=lambda *_: digits)
    sequence = answer(make_engine(zoo.target("llama")), request)
    assert [token.id for token in sequence.answer[:-1]] == expected
    assert sequence.finish_reason == FinishReason.EOS_TOKEN


def test_requests_that_share_a_grammar_do_not_share_its_state(zoo, compiler):
    engine, pattern = make_engine(zoo.target("llama")), r"[a-c]{3}-(yes|no)"
    requests = [
        constrained(zoo, compiler.compile("regex", pattern), do_sample=True, seed=s)
        for s in range(4)
    ]
    sequences = [admit(engine, request) for request in requests]
    finish(engine, *sequences)
    assert all(re.fullmatch(pattern, sequence.text) for sequence in sequences)


@pytest.mark.parametrize(
    ("notation", "source", "message"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("json", "{", "cannot be used"),
        ("json", '{"type": "mystery"}', "mystery"),
        ("json", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json", '{"$ref": "#/nowhere"}', "nowhere"),
        ("json", '{"$ref": "other.json"}', "other.json"),
        ("json", '{"type": "integer", "minimum": 2, "maximum": 1}', "[Uu]nsatisfiable"),
        ("regex", "a" * 1_000_001, "limit of 1,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(compiler, notation, source, message):
    with pytest.raises(RequestError, match=message):
        compiler.compile(notation, source)


def test_a_slow_grammar_is_refused_at_its_deadline(compiler, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(grammar_module, "MAX_GRAMMAR_SECONDS", 0.05)
    monkeypatch.setattr(grammar_module, "_translated", lambda *_: released.wait(60) and "")
    with pytest.raises(RequestError, match=r"limit of 0\.05 seconds"):
        compiler.compile("regex", "a")
    released.set()


def test_a_grammar_that_turns_slow_fails_its_own_request_alone(zoo, compiler, monkeypatch):
    engine = make_engine(zoo.target("llama"))
    slow = admit(engine, constrained(zoo, compiler.compile("regex", "a+")))
    other = admit(engine, constrained(zoo, None))
    monkeypatch.setattr(grammar_module, "MAX_GRAMMAR_SECONDS", -1)
    finish(engine, slow, other)
    assert "takes longer than the limit" in slow.error
    assert_same_answer(other, answer(make_engine(engine.target), other.request))


CALL = '{"name": "a.b", "arguments": {"name": "ox", "legs": 4}}'


@pytest.mark.parametrize(
    ("text", "is_allowed", "is_call"),
    [
        (CALL, True, True),
        (" " + CALL.replace("arguments", "parameters"), True, True),
        ('{"name": "noop", "arguments": {}}', True, True),
        ("Text, with {braces}.", True, False),
        ("", True, False),
        (CALL.replace("4", "9"), False, None),
        (CALL.replace("a.b", "aab"), False, None),
        (CALL + " and text", False, None),
    ],
)
@pytest.mark.parametrize("optional", [True, False])
def test_the_tool_grammar_and_its_reader_agree(zoo, compiler, optional, text, is_allowed, is_call):
    functions = [{"name": "a.b", "parameters": SCHEMA}, {"name": "noop"}]
    tools = [Tool(type="function", function=function) for function in functions]
    matcher = compiler.compile(*call_grammar(tools, optional)).copy()._matcher
    tokens = zoo.target("llama").tokenizer.encode(text, add_special_tokens=False)
    accepted = matcher.consume_tokens(tokens) and matcher.is_accepting()
    assert accepted == (is_allowed and (optional or is_call))
    if accepted:
        reader = CallReader()
        contents, calls = zip(*(reader.push(piece, None) for piece in ["", *text]), strict=True)
        arguments = "".join(call["function"]["arguments"] for call in calls if call)
        assert "".join(contents) == ("" if is_call else text)
        assert not is_call or json.loads(arguments) == [*json.loads(text).values()][1]
