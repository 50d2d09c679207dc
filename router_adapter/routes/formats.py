"""The ways to ask for structured output: TGI's `grammar`, and OpenAI's `response_format`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import Grammar
from router_adapter.messages import to_json
from router_adapter.routes.bodies import Body, Json

# The sets of fields that may come with each type, the usual one first.
_FIELDS: dict[str, list[set[str]]] = {
    "text": [set()],
    "json": [{"value"}],
    "json_object": [{"value"}, set()],
    "json_schema": [{"json_schema"}, {"value"}],
    "regex": [{"value"}],
}


class NamedSchema(Body):
    schema_: Json = Field(default_factory=dict, alias="schema")
    strict: bool = True  # if false, keywords that no grammar can hold are relaxed
    # Labels for people.
    name: str = ""
    description: str = ""


class OutputFormat(Body):
    """TGI's and OpenAI's in one, as each of their clients sends either to both routes."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: str | Json | None = None
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        given = {name for name in ("value", "json_schema") if getattr(self, name) is not None}
        if given not in _FIELDS[self.type]:
            wanted = " ".join(_FIELDS[self.type][0]) or "no other field"
            raise ValueError(f"type {self.type} takes {wanted}")
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("a regex must be a string")
        return self

    def grammar(self, may_relax: bool = True) -> Grammar | None:
        """Only OpenAI's form can be relaxed, since only it has a `strict` to forbid that."""
        if self.type == "text":
            return None
        if isinstance(self.value, str):
            return Grammar("regex" if self.type == "regex" else "json", self.value)
        if self.json_schema is not None:
            schema = self.json_schema.schema_
            if self.json_schema.strict or not may_relax:
                return Grammar("json", to_json(schema))
            relaxed = {"json_schema": schema, "strict": False}
            return Grammar("lark", to_json({"grammars": [relaxed]}))
        if self.value is None:
            return Grammar("json", to_json({"type": "object"}))
        if self.type != "json_schema":
            return Grammar("json", to_json(self.value))
        if "schema" not in self.value:
            raise InvalidRequestError("the `value` of type json_schema must hold a `schema`")
        return Grammar("json", to_json(self.value["schema"]))
