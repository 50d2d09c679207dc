"""Receives a body. A large one waits in a file, so that a slow client holds nothing scarce."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from fastapi import Request
from starlette.requests import ClientDisconnect

from router_adapter.admission import Budget
from router_adapter.errors import (
    BodyTooLargeError,
    BodyTooSlowError,
    ClientLeftError,
    OverloadedError,
)
from router_adapter.routes.bodies import AnyBody
from router_adapter.routes.parsing import parse_body
from router_adapter.service import Service
from router_adapter.ticket import Ticket
from router_adapter.workers import in_worker

MAX_BODY_SECONDS = 120
MAX_WAIT_SECONDS = 120  # for memory
_UNSPOOLED_BYTES = 32 << 10
_UNCOUNTED_BYTES = 4 << 10  # such a body never waits for memory


@asynccontextmanager
async def received(request: Request, service: Service) -> AsyncIterator[IO[bytes]]:
    """Yields the whole body, with the file's position at its end."""
    with ExitStack() as claims:
        file = claims.enter_context(SpooledTemporaryFile(_UNSPOOLED_BYTES))
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                await _receive(request, service, file, claims)
        except ClientDisconnect as error:
            raise ClientLeftError("the body was cut off") from error
        except TimeoutError as error:
            raise BodyTooSlowError(
                f"the body took longer than the limit of {MAX_BODY_SECONDS} seconds"
            ) from error
        except OSError as error:
            raise OverloadedError(f"the body could not be stored ({error.strerror})") from error
        yield file


async def _receive(request: Request, service: Service, file: IO[bytes], claims: ExitStack) -> None:
    most = service.payload_limit
    _check_length(int(request.headers.get("Content-Length", 0)), most)
    size = claimed = 0
    async for chunk in request.stream():
        size += len(chunk)
        _check_length(size, most)
        if size <= _UNSPOOLED_BYTES:
            file.write(chunk)
            continue
        if size > claimed:
            more = max(size - claimed, _UNSPOOLED_BYTES)  # so that a trickle makes few claims
            service.admission.disk.take(more, claims)
            claimed += more
        await in_worker(file.write, chunk)


def _check_length(size: int, most: int) -> None:
    if size > most:
        raise BodyTooLargeError(f"the body exceeds the limit of {most:,} bytes (--payload-limit)")


async def read_body(
    file: IO[bytes], kind: type[AnyBody], service: Service, ticket: Ticket
) -> AnyBody:
    """Waits until there is the memory for it."""
    if file.tell() <= _UNCOUNTED_BYTES:
        body, _ = await in_worker(parse_body, file, kind)
        return body
    memory = service.admission.memory
    try:
        async with asyncio.timeout(MAX_WAIT_SECONDS):
            return await _parse_within(memory, file, kind, ticket.claims)
    except TimeoutError as error:
        raise OverloadedError(memory.refusal) from error


async def _parse_within(
    memory: Budget, file: IO[bytes], kind: type[AnyBody], claims: ExitStack
) -> AnyBody:
    size = file.tell()
    most = memory.limit * 3 // 4  # no one request may keep the others out
    while size <= most:
        async with memory.room_for(size):
            body, size = await in_worker(parse_body, file, kind)
            if size <= most and memory.has_room(size):
                memory.take(size, claims)
                return body
        del body  # it was heavier than it was long, so it waits for that much room
    raise BodyTooLargeError(
        f"the body takes {size:,} bytes once parsed, over the limit of {most:,} "
        "(three quarters of --max-bytes-in-flight)"
    )
