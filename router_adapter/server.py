"""Serves HTTP over a supervised shard, until a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from router_adapter.app import create_app
from router_adapter.batcher import Batcher
from router_adapter.service import Service
from router_adapter.settings import Settings, ShardSource, TokenLimits
from router_adapter.supervisor import Supervisor


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service),
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=service.settings.graceful_termination_timeout,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again once drained, before the shard is stopped


async def serve(
    source: ShardSource,
    limits: TokenLimits,
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[str], None],
) -> None:
    """Returns after SIGINT or SIGTERM, once running requests have finished."""
    batcher = Batcher(settings.validation_workers, settings.stream_interval_ms)
    supervisor = Supervisor(batcher, source, limits, settings.max_step_seconds)
    supervising = asyncio.create_task(supervisor.run())
    started = asyncio.create_task(supervisor.started.wait())
    _on_signals(started.cancel)
    try:
        await asyncio.wait([supervising, started], return_when=asyncio.FIRST_COMPLETED)
        if supervisor.started.is_set() and not started.cancelled():
            server = HttpServer(Service(batcher, settings))
            _on_signals(lambda: _wind_down(server))
            supervising.add_done_callback(lambda _: _wind_down(server))
            listener.listen(server.config.backlog)
            on_ready(batcher.shard.model.model_id)
            await server.serve([listener])
    finally:
        supervising.cancel()
        with suppress(asyncio.CancelledError):
            await supervising


def _on_signals(act: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, act)


def _wind_down(server: HttpServer) -> None:
    """Drains. The second time, it stops waiting for that."""
    server.force_exit = server.should_exit
    server.should_exit = True
