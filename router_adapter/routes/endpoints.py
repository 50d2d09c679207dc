"""Registers POST routes whose work stops when the client leaves."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.types import Receive

from router_adapter.errors import ClientLeftError
from router_adapter.routes.bodies import AnyBody, Body
from router_adapter.routes.receiving import read_body, received
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker

_REFERENCE = "#/components/schemas/{model}"
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))

Result = TypeVar("Result")
Handler = Callable[[AnyBody, Ticket], Awaitable[Response]]


def post(
    router: APIRouter, service: Service, path: str, kind: type[AnyBody]
) -> Callable[[Handler[AnyBody]], None]:
    """As `router.post`, but FastAPI would read a body of any size before looking at it."""

    def register(handler: Handler[AnyBody]) -> None:
        async def endpoint(request: Request) -> Response:
            ticket: Ticket = request.scope["ticket"]
            async with received(request, service) as file:
                service.admission.requests.take(1, ticket.claims)
                reading = read_body(file, kind, service, ticket)
                body = await while_connected(reading, request.receive)
            return await while_connected(handler(body, ticket), request.receive)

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


async def json_response(make: Callable[[], object], headers: Mapping[str, str]) -> Response:
    def encode() -> bytes:
        # Unlike `dumps`, this lets other threads run during a reply of many log-probabilities.
        return "".join(_ENCODER.iterencode(make())).encode()

    return Response(await in_worker(encode), headers=headers, media_type="application/json")


def add_openapi_schemas(app: FastAPI, kinds: Sequence[type[Body]]) -> None:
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
