"""Grammars hold the answer to their form, and speculation goes on beneath them."""

import json
import re
from contextlib import suppress
from itertools import cycle, repeat

import jsonschema
import psutil
import pytest

from integration.support.processes import wait_until
from router_adapter.routes.call_formats import CallFormat
from router_adapter.routes.formats import OutputFormat
from router_adapter.routes.tools import CallReader, Tool, call_grammar
from tests.support.checkpoints import TOKEN
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
)
from tests.support.grammars import RUNAWAY, fits, has_ended
from tests.support.scripted import ScriptedDrafter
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


@pytest.fixture(scope="module")
def compiler(zoo):
    return GrammarCompiler(zoo.target("llama"))


def fresh_compiler(zoo):
    """With one grammar compiled, and the process that its others descend from."""
    compiler, before = GrammarCompiler(zoo.target("llama")), set(psutil.Process().children())
    compiler.compile("regex", "a")
    (first,) = set(psutil.Process().children()) - before
    return compiler, first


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

    plain.tokens += [TOKEN["a"]] * 6  # for the draft to propose after the end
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
    sequences = [add(engine, request) for request in requests]
    finish(engine, *sequences)
    assert all(re.fullmatch(pattern, sequence.text) for sequence in sequences)


@pytest.mark.parametrize(
    ("notation", "source", "message"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "a" * 900 + "(", "unclosed group"),
        ("regex", "a\\", "lone backslash"),
        ("regex", "a$b", "not supported"),
        ("regex", r"[^\s\S]", "no text fits it"),
        ("regex", "(" * 50_000 + ")" * 50_000, "nested"),
        ("json", "{", "not valid JSON"),
        ("json", "[]", "must be a JSON object"),
        ("json", '{"items":' * 200 + "{}" + "}" * 200, "nested too deeply"),
        ("json", '{"items":' * 50_000 + "{}" + "}" * 50_000, "nested too deeply"),
        ("json", '{"$ref": "#"}', "no text fits it"),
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
    with pytest.raises(RequestError, match=message) as refusal:
        compiler.compile(notation, source)
    assert "start:" not in str(refusal.value)


@pytest.mark.parametrize(
    "source",
    [
        "start: " + "(" * 50_000 + '"a"' + ")" * 50_000,
        "start: T0\n" + "".join(f'T{i}: "a" T{i + 1}\n' for i in range(30_000)) + 'T30000: "a"',
    ],
    ids=["brackets", "chain"],
)
def test_deep_lark_is_refused(compiler, source):
    with pytest.raises(RequestError, match="nested"):
        compiler.compile("lark", source)


def test_a_slow_grammar_is_stopped_at_its_deadline(zoo, monkeypatch):
    compiler, first = fresh_compiler(zoo)
    before = set(first.children())
    monkeypatch.setattr(grammar_module, "MAX_GRAMMAR_SECONDS", 0.05)
    monkeypatch.setattr(grammar_module, "MAX_GRAMMAR_BYTES", 2 << 30)
    with pytest.raises(RequestError, match=r"limit of 0\.05 seconds"):
        compiler.compile("regex", RUNAWAY)
    assert not psutil.wait_procs(set(first.children()) - before, timeout=2)[1]


@pytest.mark.parametrize(
    ("notation", "source", "message"),
    [
        ("regex", "[0-9]{5}" + RUNAWAY, "takes longer than the limit"),
        ("lark", "start: s /a{200}/\ns: s s s s | /[a-z]/ |", r"0\.001 seconds a token"),
    ],
    ids=["one-token", "every-token"],
)
def test_a_grammar_that_turns_slow_fails_its_own_request_alone(
    zoo, compiler, monkeypatch, notation, source, message
):
    engine, grammar = make_engine(zoo.target("llama")), compiler.compile(notation, source)
    monkeypatch.setattr(grammar_module, "MAX_GRAMMAR_SECONDS", 0.3)
    monkeypatch.setattr(grammar_module, "MAX_MEAN_TOKEN_SECONDS", 0.001)
    # Each mask costs more than the last, so even a fast machine runs out of time in 400 tokens.
    request = make_request(engine.target, ["?"], 400, ignore_eos=False, grammar=grammar)
    slow, other = add(engine, request), add(engine, constrained(zoo, None))
    finish(engine, slow, other)
    assert re.search(message, slow.error)
    assert_same_answer(other, answer(make_engine(engine.target), other.request))


@pytest.mark.parametrize("depth", [0, 3])
def test_steps_go_on_without_an_answer_whose_mask_is_late_and_it_loses_nothing(zoo, depth):
    compiler, first = fresh_compiler(zoo)
    request = constrained(zoo, compiler.compile("regex", "[a-z]{40}"), do_sample=True)
    other_request = make_request(zoo.target("llama"), ["b"], 30, speculate=0)
    plain = answer(make_engine(zoo.target("llama")), request)
    engine = make_engine(zoo.target("llama"), ScriptedDrafter([plain], repeat(depth)))
    late = add(engine, request)
    while len(late.answer) < 3:
        engine.step()
    # Stopped between two masks, so the next step has one for its root and none for a child.
    assert late.sampler.grammar.has_mask(within_seconds=4)
    workers = first.children(recursive=True)
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.suspend()
    try:
        before = len(late.answer)
        assert len(answer(engine, other_request).answer) == 30
        assert (len(late.answer), late.error) == (before + 1, None)
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.resume()
    finish(engine, late)
    assert_same_answer(late, plain)
    assert len(late.answer) == 1 + late.stats.steps + late.stats.accepted


def test_a_crash_in_one_answer_spares_another_with_the_same_grammar(compiler):
    grammar = compiler.compile("regex", "yes|x[0-9]{5}" + RUNAWAY)
    begun = grammar.copy()
    with pytest.raises(RequestError, match="the limit of"):
        fits(grammar, "x12345a")
    assert fits(begun, "yes")
    assert fits(grammar, "yes")


def test_the_cache_is_bounded_and_its_processes_end_with_it(zoo, monkeypatch):
    compiler, first = fresh_compiler(zoo)
    monkeypatch.setattr(grammar_module, "_CACHED_GRAMMARS", 3)
    running = compiler.compile("regex", "old").copy()
    for count in range(8):
        newest = compiler.compile("regex", f"a{{{count}}}")
    assert compiler.compile("regex", "a{7}") is newest
    assert fits(running, "old")
    del running, newest
    wait_until(lambda: len(first.children(recursive=True)) == 3)

    monkeypatch.setattr(grammar_module, "_CACHED_BYTES", 1 << 20)
    compiler.compile("json", json.dumps({"enum": [*map(str, range(10_000))]}))
    wait_until(lambda: len(first.children(recursive=True)) == 1)
    del compiler
    assert not first.is_running()


def test_workers_that_were_killed_are_replaced(zoo):
    compiler, first = fresh_compiler(zoo)
    for process in [*first.children(), first]:
        process.kill()
        wait_until(lambda process=process: has_ended(process))
    assert fits(compiler.compile("regex", "a"), "a")


def test_workers_load_no_torch(zoo):
    compiler, first = fresh_compiler(zoo)
    paths = [region.path for region in first.children()[0].memory_maps()]
    assert any("llguidance" in path for path in paths)
    assert not any("libtorch" in path for path in paths)
    del compiler


def test_a_copy_goes_on_from_where_its_original_is(compiler):
    original = compiler.compile("regex", "a(b|c)d").copy()
    original.advance(TOKEN["a"])
    assert [fits(original, rest) for rest in ("bd", "cd", "abd")] == [True, True, False]


def test_thousands_of_optional_properties_are_served(compiler):
    inner = {"properties": {f"p{i}": {"type": "null"} for i in range(2000)}}
    schema = {"type": "object", "properties": {"o": inner | {"additionalProperties": False}}}
    grammar = compiler.compile("json", json.dumps(schema))
    assert fits(grammar, '{"o": {"p0": null, "p7": null, "p1999": null}}')
    assert not fits(grammar, '{"o": {"p0": null, "p2000": null}}')


@pytest.mark.parametrize(
    "options",
    [{"whitespace_flexible": True}, {"whitespace_pattern": "[ x]*"}, {"item_separator": "[;,] *"}],
)
def test_x_guidance_does_not_change_the_spacing(compiler, options):
    schema = {"type": "array", "x-guidance": options}
    for strict in (True, False):
        grammar = compiler.compile(*named_format(schema, strict=strict).grammar())
        texts = ["[1, 2]", "[1,  2]", "[ 1, 2]", "[1; 2]", "[x1]"]
        assert [text for text in texts if fits(grammar, text)] == ["[1, 2]"]


def named_format(schema, **fields):
    return OutputFormat(type="json_schema", json_schema={"schema": schema, **fields})


def test_only_openais_format_is_relaxed_and_only_if_strict_is_false(compiler):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 2, "x-guidance": {"lenient": True}}
    relaxed = compiler.compile(*named_format(schema, strict=False).grammar())
    assert fits(relaxed, "[1, 1]")
    assert not fits(relaxed, "[1, 2, 3]")
    for grammar in (
        named_format(schema).grammar(),
        named_format(schema, strict=True).grammar(),
        named_format(schema, strict=False).grammar(may_relax=False),
        OutputFormat(type="json", value=schema).grammar(),
        OutputFormat(type="json_schema", value={"schema": schema}).grammar(),
    ):
        with pytest.raises(RequestError, match="`uniqueItems` at #: it is not supported"):
            compiler.compile(*grammar)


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
def test_the_tool_grammar_and_its_reader_agree(compiler, optional, text, is_allowed, is_call):
    functions = [{"name": "a.b", "parameters": SCHEMA}, {"name": "noop"}]
    tools = [Tool(type="function", function=function) for function in functions]
    accepted = fits(compiler.compile(*call_grammar(tools, optional, CallFormat())), text)
    assert accepted == (is_allowed and (optional or is_call))
    if accepted:
        reader = CallReader(CallFormat())
        contents, calls = zip(*(reader.push(piece, None) for piece in ["", *text]), strict=True)
        arguments = "".join(call["function"]["arguments"] for call in calls if call)
        assert "".join(contents) == ("" if is_call else text)
        assert not is_call or json.loads(arguments) == [*json.loads(text).values()][1]


def test_answers_that_together_take_too_much_memory_end_and_a_modest_one_goes_on(zoo, monkeypatch):
    monkeypatch.setattr(grammar_module, "MAX_ALL_GRAMMARS_BYTES", 64 << 20)
    target = zoo.target("llama")
    compiler, engine = GrammarCompiler(target), make_engine(target)

    def admitted(pattern, seed):
        grammar, sampling = compiler.compile("regex", pattern), {"do_sample": True, "seed": seed}
        return add(engine, make_request(target, ["a"], 200, grammar=grammar, sampling=sampling))

    growing = [admitted("[0-9]{5}" + "a?" * 2000, seed) for seed in range(6)]
    modest = admitted("[0-9]{200}", 0)
    finish(engine, modest, *growing)
    assert any("its share of the limit of 64 MiB" in (each.error or "") for each in growing)
    assert re.fullmatch("[0-9]{200}", modest.text)
