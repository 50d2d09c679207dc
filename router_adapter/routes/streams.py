"""Sends a request's updates as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import NamedTuple, Self

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from router_adapter.errors import ClientLeftError, RouterError
from router_adapter.jobs import Job, Update
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import while_connected
from router_adapter.service import Service

MAX_BLOCKED_SECONDS = 60  # for a client that has stopped reading

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Dialect(NamedTuple):
    events: Callable[[Update], list[Json]]
    error_event: Callable[[RouterError], Mapping[str, object]]
    last_line: str = ""


class EventStream(Response):
    """Create it with `await EventStream.open(...)`, so that a refusal still gets its status."""

    media_type = "text/event-stream"

    def __init__(self, service: Service, updates: AsyncGenerator[Update], dialect: Dialect) -> None:
        super().__init__(headers=_HEADERS)
        del self.headers["Content-Length"]
        self._metrics = service.metrics
        self._updates = updates
        self._dialect = dialect

    @classmethod
    async def open(cls, service: Service, jobs: list[Job], dialect: Dialect) -> Self:
        updates = service.generate(*jobs)
        await anext(updates)
        return cls(service, updates, dialect)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(MAX_BLOCKED_SECONDS):
                    await send(message)
            except (TimeoutError, OSError) as error:
                raise ClientLeftError("the client stopped reading") from error

        async with aclosing(self._updates):
            try:
                await while_connected(self._stream(send_in_time), receive)
            except ClientLeftError as error:
                self._metrics.failed(error)
                return
        await send({"type": "http.response.body"})

    async def _stream(self, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async for update in self._updates:
                await write("".join(map(_line, self._dialect.events(update))))
        except RouterError as error:
            await write(_line(self._dialect.error_event(error)))
            self._metrics.failed(error)
        await write(self._dialect.last_line)


def _line(event: Mapping[str, object]) -> str:
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
