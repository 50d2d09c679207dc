"""Registers POST routes whose work stops when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.types import Receive

from router_adapter.errors import ClientLeftError
from router_adapter.routes.bodies import AnyBody, Body, read_body
from router_adapter.service import Service

_REFERENCE = "#/components/schemas/{model}"

Result = TypeVar("Result")
Handler = Callable[[AnyBody], Awaitable[Response]]


def post(
    router: APIRouter, service: Service, path: str, kind: type[AnyBody]
) -> Callable[[Handler[AnyBody]], None]:
    """As `router.post`, but FastAPI would read a body of any size before looking at it."""

    def register(handler: Handler[AnyBody]) -> None:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind, service.settings.payload_limit)
            return await while_connected(handler(body), request.receive)

        content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}
        router.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            name=handler.__name__,
            summary=handler.__doc__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )

    return register


def describe_bodies(app: FastAPI, kinds: Sequence[type[Body]]) -> None:
    """Adds what `post` refers to, and the API key, to the OpenAPI document."""
    _, schemas = models_json_schema([(k, "validation") for k in kinds], ref_template=_REFERENCE)
    document = app.openapi()
    document["security"] = [{}, {"key": []}]
    document["components"] = {
        "schemas": schemas["$defs"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    app.openapi = lambda: document  # type: ignore[method-assign]


async def while_connected(work: Awaitable[Result], receive: Receive) -> Result:
    """With the body read, the only message left to receive is that the client has gone."""
    task, departure = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, departure], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientLeftError("the client left")
        return task.result()
    finally:
        departure.cancel()
        if task.cancel():
            await asyncio.wait([task])
