"""Reads request bodies: bounded in size, strictly typed, with nothing ignored."""

import base64
import json
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from router_adapter.errors import BodyTooLargeError, InvalidRequestError

MAX_BODY_BYTES = 32 << 20
MAX_TOP_TOKENS = 20

Count = Annotated[int, Field(ge=1, lt=2**31)]
Speculate = Annotated[int, Field(ge=0, lt=2**31)]
TopTokens = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(gt=0, le=1)]
StopSequences = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=16)
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Clients send null for every option that they know and the user has not set."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, kind: type[AnyBody]) -> AnyBody:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise BodyTooLargeError(f"the body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB")
        return kind.model_validate(json.loads(content))
    except ClientDisconnect as error:
        raise InvalidRequestError("the body was cut off") from error
    except ValidationError as error:
        raise InvalidRequestError(_describe(error)) from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from error


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"])).encode(errors="replace").decode()[:200] or "body"
    if problem["type"] == "extra_forbidden":
        return f"`{where}` is not supported"
    return f"`{where}`: {problem['msg'][:200]}"


def read_image(url: str, number: int) -> bytes:
    """The content of a data URI. Its media type is not trusted, so not read."""
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InvalidRequestError(f"image {number} must be a base64 data URI; URLs are not fetched")
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise InvalidRequestError(f"image {number} is not valid base64") from error
