"""Streaming replies and server-sent events, sent for as long as the client reads them."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from router_adapter.errors import ClientLeftError, RouterError, ShuttingDownError
from router_adapter.jobs import Job, Update
from router_adapter.routes.bodies import Json
from router_adapter.routes.endpoints import while_connected
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker

MAX_BLOCKED_SECONDS = 60  # for a client that has stopped reading
_LAST_WORD_SECONDS = 1

_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Stream(Response):
    def __init__(
        self,
        ticket: Ticket,
        pieces: AsyncGenerator[str],
        media_type: str,
        error_text: Callable[[RouterError], str] = lambda error: "",
    ) -> None:
        super().__init__(media_type=media_type)
        del self.headers["Content-Length"]
        self._ticket = ticket
        self._pieces = pieces
        self._error_text = error_text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_text, seconds = "", MAX_BLOCKED_SECONDS
        try:
            async with aclosing(self._pieces):
                await while_connected(self._send_pieces(send), receive)
        except ClientLeftError:
            raise
        except RouterError as error:
            self._ticket.error, last_text = error, self._error_text(error)
        except asyncio.CancelledError:  # by the end of a drain
            self._ticket.error = ShuttingDownError()
            last_text, seconds = self._error_text(self._ticket.error), _LAST_WORD_SECONDS
        await _send_in_time(send, _body(last_text, more=False), seconds)

    async def _send_pieces(self, send: Send) -> None:
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        await _send_in_time(send, start, MAX_BLOCKED_SECONDS)
        async for text in self._pieces:
            await _send_in_time(send, _body(text, more=True), MAX_BLOCKED_SECONDS)


def _body(text: str, more: bool) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": more}


async def _send_in_time(send: Send, message: Message, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            await send(message)
    except (TimeoutError, OSError) as error:
        raise ClientLeftError("the client stopped reading") from error


class EventFormat(NamedTuple):
    """How a route writes server-sent events."""

    events: Callable[[Update], list[Json]]
    error_event: Callable[[RouterError], Mapping[str, object]]
    first_events: Sequence[Json] = ()
    last_line: str = ""
    names_events: bool = False  # by their `type`

    def lines(self, events: Sequence[Mapping[str, object]]) -> str:
        lines = []
        for event in events:
            if self.names_events:
                lines.append(f"event: {event['type']}\n")
            lines.append(f"data: {json.dumps(event, separators=(',', ':'))}\n\n")
        return "".join(lines)


async def event_stream(
    service: Service, ticket: Ticket, jobs: list[Job], event_format: EventFormat
) -> Stream:
    """Returns once the jobs are admitted, so that a refusal still gets its status."""

    def update_lines(update: Update) -> str:
        return event_format.lines(event_format.events(update))

    def error_lines(error: RouterError) -> str:
        return event_format.lines([event_format.error_event(error)]) + event_format.last_line

    async def pieces() -> AsyncGenerator[str]:
        async with aclosing(service.generate(ticket, *jobs)) as updates:
            await anext(updates)
            yield ""
            if event_format.first_events:
                yield event_format.lines(event_format.first_events)
            async for update in updates:
                if update.prompt is None:
                    yield update_lines(update)
                else:  # a scored prompt may take long to write
                    yield await in_worker(update_lines, update)
        yield event_format.last_line

    admitted = pieces()
    await anext(admitted)
    stream = Stream(ticket, admitted, "text/event-stream", error_lines)
    stream.headers.update(_EVENT_HEADERS)
    return stream
