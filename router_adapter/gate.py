"""Every POST request's way in and out: the key, overload, its ticket, and the log."""

import asyncio
import secrets
import traceback
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router_adapter.errors import (
    OverloadedError,
    RouterError,
    ShuttingDownError,
    UnauthorizedError,
)
from router_adapter.service import Service
from router_adapter.ticket import Ticket


def _error_response(error: RouterError, path: str) -> Response:
    if isinstance(error, UnauthorizedError):
        return Response(status_code=error.status, headers={"WWW-Authenticate": "Bearer"})
    headers = {"Retry-After": "1"} if isinstance(error, OverloadedError) else None
    return JSONResponse(error.body(path), error.status, headers)


class Gate:
    """As in TGI, health, information and metrics stay open."""

    def __init__(self, app: ASGIApp, service: Service, post_routes: Collection[str]) -> None:
        self._app = app
        self._service = service
        self._post_routes = post_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, is_post = scope["path"], scope["method"] == "POST"
        # Any other path is the user's text, which the log never holds.
        ticket = scope["ticket"] = Ticket(path if path in self._post_routes else "(no such route)")
        status: int | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with ticket.claims:
                if is_post:
                    self._admit(scope)
                await self._app(scope, receive, send_and_note)
        except (RouterError, asyncio.CancelledError) as error:  # only the end of a drain cancels
            ticket.error = error if isinstance(error, RouterError) else ShuttingDownError()
            if status is None:
                await _error_response(ticket.error, path)(scope, receive, send)
        finally:
            if is_post:
                self._record(ticket, status or 500)

    def _admit(self, scope: Scope) -> None:
        """Refuses what it can before the body is read."""
        if (key := self._service.settings.api_key) is not None:
            scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise UnauthorizedError("the API key is missing or wrong")
        self._service.metrics.requests.inc()
        self._service.admission.requests.check(1)

    def _record(self, ticket: Ticket, status: int) -> None:
        if ticket.error and not isinstance(ticket.error, UnauthorizedError):
            self._service.metrics.failed(ticket.error)
        ticket.log(status)
        # Tasks and tracebacks form cycles, which would keep the body until the collector runs.
        error: BaseException | None = ticket.error
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        ticket.error = None
