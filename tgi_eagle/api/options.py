"""The sampling parameters and other options that a call takes as keywords."""

import reprlib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.schema import schema_text


def _not_text(value: object) -> object:
    """Pydantic's strict mode would refuse NumPy's numbers as well."""
    if isinstance(value, str | bytes):
        raise ValueError("text is not allowed")
    return value


def _listed_text(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Integer = Annotated[int, BeforeValidator(_not_text)]
_Count = Annotated[int, Field(ge=0), BeforeValidator(_not_text)]
_Number = Annotated[float, BeforeValidator(_not_text)]
_Switch = Annotated[bool, BeforeValidator(_not_text)]
_TokenId = Annotated[int, Field(ge=0)]  # may be text, as the keys of JSON are
_Bias = Annotated[float, Field(ge=-100, le=100), BeforeValidator(_not_text)]


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `generate_batch`. See docs/python.md."""

    max_new_tokens: _Integer
    min_tokens: _Count
    temperature: Annotated[float, Field(ge=0), BeforeValidator(_not_text)]
    seed: _Integer | None
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_not_text)]
    top_p: _Number
    min_p: _Number
    typical_p: _Number
    repetition_penalty: _Number
    frequency_penalty: _Number
    presence_penalty: _Number
    logit_bias: Mapping[_TokenId, _Bias]
    watermark: _Switch
    stop: Annotated[Iterable[str], BeforeValidator(_listed_text), AfterValidator(tuple)]
    stop_token_ids: Annotated[
        Iterable[_TokenId], BeforeValidator(_not_text), AfterValidator(frozenset)
    ]
    ignore_eos: _Switch
    skip_special_tokens: _Switch
    schema: Annotated[
        Mapping[str, Any] | str | Path | type[BaseModel] | None, PlainValidator(schema_text)
    ]
    regex: str | None
    adapter: str | None
    top_logprobs: _Count
    prompt_logprobs: _Switch
    speculate: _Integer | None
    continue_final_message: _Switch | None
    chat_template_kwargs: Mapping[str, JsonValue]


_VALIDATORS: dict[str, TypeAdapter[Any]] = {
    name: TypeAdapter(hint) for name, hint in get_type_hints(Options, include_extras=True).items()
}


def check_options(options: Mapping[str, Any]) -> Options:
    """Checks names and types. None stands for the default, and the schema becomes its text."""
    checked = {}
    for name, value in options.items():
        if name not in _VALIDATORS:
            similar = get_close_matches(name, _VALIDATORS, n=1)
            hint = f"did you mean `{similar[0]}`?" if similar else f"use {', '.join(_VALIDATORS)}"
            raise TypeError(f"there is no option `{name}`; {hint}")
        if value is None:
            continue
        try:
            checked[name] = _VALIDATORS[name].validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise RequestError(f"`{name}` cannot be {reprlib.repr(value)}: {reason}") from None
    return cast(Options, checked)
