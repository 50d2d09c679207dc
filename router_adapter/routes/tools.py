"""Tool calls: the grammar that makes a model write one, and reading it back.

A call is `{"name": ..., "arguments": {...}}`. Llama 3's template teaches `parameters` instead, so
that is allowed as well.
"""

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

_OPENING = r' ?\{{"name": "({name})", "(?:arguments|parameters)": '
_ANY_OPENING = re.compile(_OPENING.format(name='[^"]+'))
_MAY_OPEN = re.compile(r" ?(\{|\Z)")
_NOT_A_CALL = r"(?s: ?[^{ ].*|  .*| )"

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


def call_grammar(tools: Sequence[Tool], optional: bool) -> Grammar:
    """Each schema is a grammar of its own, so that its `$ref`s keep their meaning."""
    starts = [f"call_{index}" for index in range(len(tools))]
    if optional:
        starts.append("TEXT?")
    rules = [f"start: {' | '.join(starts)}", f"TEXT: /{_NOT_A_CALL}/"]
    schemas = []
    for index, tool in enumerate(tools):
        function = tool.function
        opening = _OPENING.format(name=function.name.replace(".", r"\."))
        rules.append(f'call_{index}: /{opening}/ @arguments_{index} "}}"')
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
    """Tells, as an answer arrives, whether it is text or a call."""

    def __init__(self) -> None:
        self.is_call = False
        self._is_text = False
        self._held = ""
        self._arguments = ""  # all so far, held or not

    def push(self, text: str, ending: Ending | None) -> tuple[str, Json | None]:
        """Returns what is new of the content and of the call."""
        call: Json = {}
        held, self._held = self._held, ""
        text = held + text
        if not (self.is_call or self._is_text):
            if opening := _ANY_OPENING.match(text):
                self.is_call = True
                text = text[opening.end() :]
                identity = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                call = {**identity, "function": {"name": opening[1]}}
            elif ending is None and _MAY_OPEN.match(text):
                self._held = text
                return "", None
            else:
                self._is_text = True
        if self._is_text:
            return text, None
        self._arguments += text[len(held) :] if self._arguments else text
        if ending is None or _closes_the_call(self._arguments):  # the last brace is the call's own
            text, self._held = text[:-1], text[-1:]
        call.setdefault("function", {})["arguments"] = text
        return "", call
