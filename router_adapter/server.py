"""The HTTP application, and serving it until a signal or the shard's death."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from router_adapter.batcher import Batcher
from router_adapter.errors import RouterError, ShardExitedError
from router_adapter.launcher import Launched
from router_adapter.routes import openai, tgi

_DRAIN_SECONDS = 60


async def create_app(batcher: Batcher) -> FastAPI:
    status = await batcher.shard.status()
    app = FastAPI(openapi_url=None)
    app.include_router(tgi.routes(batcher, status.takes_images))
    app.include_router(openai.routes(batcher, status.model_id))

    @app.exception_handler(RouterError)
    async def refuse(request: Request, error: RouterError) -> JSONResponse:
        return JSONResponse(tgi.error_body(error), error.status)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        body = {"error": error.detail, "error_type": "validation"}
        return JSONResponse(body, error.status_code, error.headers)

    return app


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Uvicorn would raise the signal again once drained, before the shard has been stopped.
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.handle_exit, number, None)
        yield


async def serve(launched: Launched, listener: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM, once running requests have finished."""
    app = await create_app(launched.batcher)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
    server = _Server(config)
    shard_exit = asyncio.create_task(launched.process.wait())
    shard_exit.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    if not shard_exit.cancel():
        raise ShardExitedError(shard_exit.result())
