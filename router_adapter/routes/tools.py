"""Tool calls: the grammar that makes a model write one, and reading it back."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from router_adapter.errors import ToolError
from router_adapter.jobs import Ending, Grammar
from router_adapter.messages import to_json
from router_adapter.routes.bodies import Body, Json
from router_adapter.routes.call_formats import OPENING, CallFormat

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # unless true, keywords that no grammar can hold are relaxed


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedTool


def offered(tools: Sequence[Tool], choice: ToolChoice) -> list[Tool]:
    names = [tool.function.name for tool in tools]
    if len(set(names)) < len(names):
        raise ToolError("two of the `tools` have the same name")
    if isinstance(choice, NamedTool):
        if choice.function.name not in names:
            raise ToolError(f"`tool_choice` names {choice.function.name}, which is not in `tools`")
        return [tools[names.index(choice.function.name)]]
    if choice == "required" and not tools:
        raise ToolError("`tool_choice` is required, and there are no `tools`")
    return [] if choice == "none" else list(tools)


def instruction(tools: Sequence[Tool], optional: bool) -> str:
    """For a chat template that has no place for tools."""
    listing = "\n".join(to_json(tool.function.model_dump(exclude_none=True)) for tool in tools)
    return (
        f"You {'may' if optional else 'must'} call one of these functions:\n{listing}\n"
        'To call one, reply with only {"name": ..., "arguments": {...}}.\n\n'
    )


def call_grammar(tools: Sequence[Tool], optional: bool, form: CallFormat) -> Grammar:
    """Each schema is a grammar of its own, so that its `$ref`s keep their meaning."""
    calls = " | ".join(f"call_{index}" for index in range(len(tools)))
    rules = [f"start: {'free' if optional else 'call'}", f"call: marker ({calls})", form.rules]
    closing = json.dumps("}" + form.tail)
    schemas = []
    for index, tool in enumerate(tools):
        function = tool.function
        opening = form.lead + OPENING.format(name=function.name.replace(".", r"\."))
        rules.append(f"call_{index}: /{opening}/ @arguments_{index} {closing}")
        schemas.append(
            {
                "name": f"arguments_{index}",
                "json_schema": _arguments_schema(function),
                "label": f"tool `{function.name}`",
                "strict": bool(function.strict),
            }
        )
    return Grammar("lark", to_json({"grammars": [{"lark_grammar": "\n".join(rules)}, *schemas]}))


def _arguments_schema(function: Function) -> Json:
    schema = function.parameters or {"additionalProperties": False}
    types = schema.get("type") or "object"
    if "object" not in (types if isinstance(types, list) else [types]):
        raise ToolError(f"tool `{function.name}`: the `type` of its `parameters` must be object")
    return {**schema, "type": "object"}


def _closes_the_call(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments[:-1]), dict)
    except (ValueError, RecursionError):
        return False


class CallReader:
    """Tells, as an answer arrives, what is text and what is a call."""

    def __init__(self, form: CallFormat) -> None:
        self.is_call = False
        self._form = form
        self._opening = re.compile(form.marker + form.lead + OPENING.format(name='[^"]+'))
        self._is_text = False  # to its end
        self._held = ""
        self._arguments = ""  # all so far, held or not

    def push(self, text: str, ending: Ending | None) -> tuple[str, Json | None]:
        """Returns what is new of the content and of the call."""
        if self.is_call:
            return "", {"function": {"arguments": self._push_arguments(text, ending)}}
        text, self._held = self._held + text, ""
        start = self._where_a_call_may_begin(text)
        if opening := self._opening.match(text, start):
            self.is_call = True
            arguments = self._push_arguments(text[opening.end() :], ending)
            identity = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            function = {"name": opening[1], "arguments": arguments}
            return text[:start], {**identity, "function": function}
        if ending is None:
            text, self._held = text[:start], text[start:]
        return text, None

    def _where_a_call_may_begin(self, text: str) -> int:
        if marker := self._form.marker_text:
            partial = (i for i in range(len(text)) if marker.startswith(text[i : i + len(marker)]))
            return next(partial, len(text))
        self._is_text = self._is_text or not re.match(self._form.may_begin, text)
        return len(text) if self._is_text else 0

    def _push_arguments(self, text: str, ending: Ending | None) -> str:
        """Holds back what may be the call's own brace, and the tail after it."""
        tail = self._form.tail
        self._arguments += text
        text = self._held + text
        if ending is None:
            text, self._held = text[: -1 - len(tail)], text[-1 - len(tail) :]
        elif _closes_the_call(self._arguments.removesuffix(tail)):
            text = text.removesuffix(tail)[:-1]
        return text
