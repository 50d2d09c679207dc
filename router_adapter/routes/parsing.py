"""Parses and validates a body, having first counted what that would cost."""

import json
import sys
from typing import IO

from pydantic import ValidationError

from router_adapter.errors import InvalidRequestError
from router_adapter.routes.bodies import AnyBody, Body, walk

MAX_VALUES = 500_000  # room for the token ids of a long prompt
MAX_CONTAINERS = 50_000
MAX_DIGITS = 400  # converting an integer takes quadratic time

_SLICE_CHARACTERS = 1 << 18
_BYTES_AROUND_A_VALUE = 100  # in the job and the protobuf messages that are made of it
_BYTES_OF_A_MODEL = 2000  # a message is a dozen objects, and the garbage collector walks them all


def parse_body(file: IO[bytes], kind: type[AnyBody]) -> tuple[AnyBody, int]:
    """Also returns the memory that the body takes, which may be many times its length."""
    try:
        body = kind.model_validate(_load_json(file))
    except ValidationError as error:
        raise _refusal(error) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    return body, sum(map(_weight, walk(body)))


def _weight(value: object) -> int:
    if isinstance(value, Body):
        return _BYTES_OF_A_MODEL
    return sys.getsizeof(value) + _BYTES_AROUND_A_VALUE


def _load_json(file: IO[bytes]) -> object:
    file.seek(0)
    content = file.read()
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    del content
    _check_size(text)
    return json.loads(text, parse_int=_integer)


def _check_size(text: str) -> None:
    """Counts the commas and brackets outside strings, in slices that each hold the GIL briefly."""
    values = containers = 0
    is_in_string, backslash = False, ""
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = backslash + text[start : start + _SLICE_CHARACTERS]
        piece = piece.replace("\\\\", "").replace('\\"', "")
        backslash = "\\" if piece.endswith("\\") else ""
        runs = piece.split('"')
        outside = "".join(runs[1::2] if is_in_string else runs[::2])
        if len(runs) % 2 == 0:
            is_in_string = not is_in_string
        values += outside.count(",")
        containers += outside.count("[") + outside.count("{")
        if values >= MAX_VALUES:
            raise InvalidRequestError(f"the body exceeds the limit of {MAX_VALUES:,} JSON values")
        if containers > MAX_CONTAINERS:
            raise InvalidRequestError(
                f"the body exceeds the limit of {MAX_CONTAINERS:,} JSON objects and arrays"
            )


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise InvalidRequestError(f"a number exceeds the limit of {MAX_DIGITS} digits")
    return int(digits)


def _refusal(error: ValidationError) -> InvalidRequestError:
    problem = error.errors(include_input=False, include_context=False)[0]
    where = ".".join(map(str, problem["loc"]))[:200]
    what = problem["msg"].removeprefix("Value error, ")[:200]
    is_ours = problem["type"] == "value_error"
    text = what if is_ours and not where else f"`{where or 'body'}`: {what}"
    text = text.encode(errors="replace").decode()
    # Pydantic's own messages may quote the value.
    return InvalidRequestError(text, text if is_ours else f"`{where}`: {problem['type']}")
