"""Tools as clients describe them, and calls as models write them."""

import json
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from router_adapter.errors import ToolError
from router_adapter.routes.call_formats import CallFormat
from router_adapter.routes.tools import CallReader, Tool, call_grammar
from tests.support.grammars import fits
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.grammar import GrammarCompiler

CALL = '{"name": "f", "arguments": {"a": {"b": "}"}}}'


@pytest.mark.parametrize("piece", [1, 3, 99])
@pytest.mark.parametrize("cut", [0, 1, 2, 4])
def test_arguments_lose_only_the_calls_own_brace_wherever_the_answer_ends(piece, cut):
    text, reader = CALL[: len(CALL) - cut], CallReader(CallFormat())
    pieces = [(text[i : i + piece], None) for i in range(0, len(text), piece)]
    calls = [reader.push(*each)[1] for each in [*pieces, ("", SimpleNamespace(reason="length"))]]
    arguments = "".join(call["function"]["arguments"] for call in calls if call)
    assert arguments == CALL[CALL.index('{"a"') : len(CALL) - max(cut, 1)]


KNOTTY = r"^(\\{2}|\s{0,3}\D|/{0,3}\\*)?.?(\D{2}éa){2}$"  # sound, but not with lengths


@pytest.fixture(scope="module")
def compile_tool(zoo):
    """The tool `my.tool`, behind another that is sound."""
    compiler = GrammarCompiler(zoo.target("llama"))

    def compile_tool(**fields):
        functions = [{"name": "other", "strict": True}, {"name": "my.tool", **fields}]
        tools = [Tool(type="function", function=function) for function in functions]
        return compiler.compile(*call_grammar(tools, False, CallFormat()))

    return compile_tool


def takes(grammar, arguments):
    return fits(grammar, json.dumps({"name": "my.tool", "arguments": arguments}))


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 2]),
        ("format", {"type": "string", "format": "path", "maxLength": 2}, "/a", "/ab"),
        ("pattern", {"type": "string", "pattern": "^(?!x).*$", "maxLength": 2}, "ab", "abc"),
        (
            "pattern",
            {"type": "string", "pattern": KNOTTY, "minLength": 3, "maxLength": 8},
            "abc",
            "",
        ),
        ("not", {"type": "string", "not": {"const": "x"}}, "y", 1),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}, []),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ("patternProperties", {"type": "object", "patternProperties": {"a": {}, "b": {}}}, {}, 1),
        ("minimum", {"type": "integer", "minimum": -(2**63), "maximum": 5}, -7, 6),
        ("required", {"type": "object", "required": True}, {}, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_that_no_grammar_holds_is_relaxed_or_named(
    compile_tool, keyword, schema, good, bad
):
    parameters = {"properties": {"x": schema, "y": {"type": "string", "pattern": "^a+$"}}}
    for strict in (None, False):
        grammar = compile_tool(parameters=parameters, strict=strict)
        assert takes(grammar, {"x": good, "y": "aa"})
        assert not takes(grammar, {"x": bad})
        assert not takes(grammar, {"x": good, "y": "b"})
    with pytest.raises(RequestError, match=f"used: tool `my.tool`: `{keyword}`") as refusal:
        compile_tool(parameters=parameters, strict=True)
    assert not any(ours in str(refusal.value) for ours in ("call_", "arguments_", "guidance"))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "str"}, "`type` at #/properties/x: Invalid type: str"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ("string", "must be an object"),
    ],
)
def test_a_broken_schema_is_refused_by_its_tools_name_though_not_strict(
    compile_tool, schema, message
):
    with pytest.raises(RequestError, match=f"tool `my.tool`: .*{message}"):
        compile_tool(parameters={"properties": {"x": schema}})


def test_parameters_must_describe_an_object(compile_tool):
    with pytest.raises(ToolError, match=r"tool `my\.tool`.*must be object"):
        compile_tool(parameters={"type": "string"})


@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {},
        {"type": "object", "properties": {}},
        {"type": "object", "properties": None, "required": None},
        {"$schema": "http://json-schema.org/schema#", "type": "object", "x-order": 1},
    ],
)
def test_a_tool_may_have_no_parameters(compile_tool, parameters):
    grammar = compile_tool(parameters=parameters)
    assert takes(grammar, {})
    assert not takes(grammar, [])


class File(BaseModel):
    kind: Literal["file"]
    path: Path
    price: Decimal | None = None


class Folder(BaseModel):
    """Recursive, through a tagged union."""

    kind: Literal["folder"]
    tags: set[str]
    entries: list[Annotated["File | Folder", Field(discriminator="kind")]] = Field(max_length=2)


def test_a_schema_from_pydantic_holds_its_calls(compile_tool):
    grammar = compile_tool(parameters=Folder.model_json_schema())
    file = File(kind="file", path="/a", price=Decimal("1.5"))
    inner = Folder(kind="folder", tags={"t"}, entries=[file])
    folder = Folder(kind="folder", tags=set(), entries=[inner, file]).model_dump(mode="json")
    assert takes(grammar, folder)
    assert not takes(grammar, folder | {"entries": [{"kind": "file"}]})
    assert not takes(grammar, folder | {"entries": folder["entries"] * 2})
