"""Turns requests away before their bodies are read: for a wrong key, or for overload."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from router_adapter.errors import OverloadedError
from router_adapter.service import Service


class Gate:
    """Guards the POST routes. As in TGI, health, information and metrics stay open."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._settings = service.settings
        self._metrics = service.metrics
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif refusal := self._refusal(scope):
            await refusal(scope, receive, send)
        else:
            self._in_progress += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._in_progress -= 1

    def _refusal(self, scope: Scope) -> Response | None:
        if (key := self._settings.api_key) is not None:
            scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        self._metrics.requests.inc()
        if self._in_progress < (limit := self._settings.max_concurrent_requests):
            return None
        error = OverloadedError(
            f"the limit of {limit} requests is reached (--max-concurrent-requests)"
        )
        self._metrics.failed(error)
        return JSONResponse(error.body(scope["path"]), error.status, {"Retry-After": "1"})
