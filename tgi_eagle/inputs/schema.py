"""JSON schemas, in the forms that users give them."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, PydanticUserError

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.files import read_file

# Unknown keywords are ignored, so an object with none of these would allow any answer at all.
_KEYWORDS = ("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")


def schema_text(given: object) -> str:
    """Takes a dict, JSON text, a JSON file's path, or a pydantic model class."""
    try:
        if isinstance(given, type) and issubclass(given, BaseModel):
            schema = given.model_json_schema()
        elif isinstance(given, Path):
            schema = json.loads(read_file(given))
        elif isinstance(given, str):
            schema = json.loads(given)
        elif isinstance(given, Mapping):
            schema = dict(given)
        else:
            raise RequestError(
                "a schema must be a dict, JSON text, a Path or a pydantic model class, "
                f"not {type(given).__name__}"
            )
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError, PydanticUserError) as error:
        raise RequestError(f"the schema is not valid JSON: {one_line(error)}") from error
    if not isinstance(schema, dict):
        raise RequestError("a schema must be a JSON object")
    if schema and not any(keyword in schema for keyword in _KEYWORDS):
        raise RequestError(
            f"the schema has none of {', '.join(_KEYWORDS)}, so it would allow any JSON; "
            "give the schema itself, not an example or a wrapper"
        )
    return text
