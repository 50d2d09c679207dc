"""Reads request bodies: bounded in size and time, strictly typed, with nothing ignored."""

import asyncio
import json
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from router_adapter.errors import (
    BodyTooLargeError,
    BodyTooSlowError,
    ClientLeftError,
    InvalidRequestError,
)

MAX_BODY_SECONDS = 120

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(gt=0, le=1)]
StopSequences = list[Annotated[str, Field(min_length=1, max_length=1000)]]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Clients send null for every option that they know and the user has not set."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


AnyBody = TypeVar("AnyBody", bound=Body)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


async def read_body(request: Request, kind: type[AnyBody], most_bytes: int) -> AnyBody:
    content = await _read_bytes(request, most_bytes)
    try:
        return kind.model_validate(json.loads(content))
    except ValidationError as error:
        raise InvalidRequestError(_describe(error)) from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from error


async def _read_bytes(request: Request, most: int) -> bytearray:
    too_large = BodyTooLargeError(f"the body exceeds the limit of {most:,} bytes (--payload-limit)")
    if int(request.headers.get("Content-Length", 0)) > most:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > most:
                    raise too_large
    except ClientDisconnect as error:
        raise ClientLeftError("the body was cut off") from error
    except TimeoutError as error:
        raise BodyTooSlowError(
            f"the body took longer than the limit of {MAX_BODY_SECONDS} seconds"
        ) from error
    return content


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    where, what = ".".join(map(str, problem["loc"]))[:200], problem["msg"][:200]
    if problem["type"] == "extra_forbidden":
        text = f"`{where}` is not supported"
    elif problem["type"] == "value_error" and not where:
        text = what.removeprefix("Value error, ")
    else:
        text = f"`{where or 'body'}`: {what.removeprefix('Value error, ')}"
    return text.encode(errors="replace").decode()
