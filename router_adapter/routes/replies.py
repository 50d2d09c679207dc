"""Sends a job's updates as one reply or as events, and cancels it if the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from router_adapter.errors import RouterError
from router_adapter.jobs import Ending, Token, Update

Json = dict[str, Any]


async def whole_answer(
    request: Request, updates: AsyncGenerator[Update]
) -> tuple[list[Token], Ending]:
    async def collect() -> tuple[list[Token], Ending]:
        async with aclosing(updates):
            steps = [update async for update in updates]
        assert steps[-1].ending is not None
        return [token for step in steps for token in step.tokens], steps[-1].ending

    # With the body read, the only message left to receive is that the client has gone.
    answer, departure = asyncio.create_task(collect()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise RouterError("the client left")
        return answer.result()
    finally:
        answer.cancel()
        departure.cancel()


class EventStream(StreamingResponse):
    """Create it with `await EventStream.open(...)`, so that a refusal still gets its status."""

    _updates: AsyncGenerator[Update]

    @classmethod
    async def open(
        cls,
        updates: AsyncGenerator[Update],
        events_of: Callable[[Update], list[Json]],
        error_event: Callable[[RouterError], Json],
        last_line: str = "",
    ) -> "EventStream":
        async def lines() -> AsyncIterator[str]:
            try:
                async for update in updates:
                    yield "".join(map(_line, events_of(update)))
            except RouterError as error:
                yield _line(error_event(error))
            yield last_line

        await anext(updates)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        stream = cls(lines(), headers=headers, media_type="text/event-stream")
        stream._updates = updates
        return stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._updates):
            await super().__call__(scope, receive, send)


def _line(event: Json) -> str:
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
