"""Serves HTTP over a supervised shard, until a signal."""

import asyncio
import gc
import json
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from router_adapter.app import create_app
from router_adapter.batcher import Batcher
from router_adapter.connections import Connection
from router_adapter.errors import InvalidRequestError
from router_adapter.routes.sampling import checkpoint_defaults
from router_adapter.service import Service
from router_adapter.settings import Settings, ShardSource, TokenLimits
from router_adapter.supervisor import Supervisor

logger = logging.getLogger(__name__)

_LAST_WORD_SECONDS = 2
_GIL_TURN_SECONDS = 0.001  # the event loop waits this long for a worker, at each system call


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service),
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=service.settings.graceful_termination_timeout,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again once drained, before the shard is stopped

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain are cancelled, and get the time to say so."""
        await super().shutdown(sockets)
        if requests := set(self.server_state.tasks):
            for request in requests:
                if not request.cancelling():
                    request.cancel()
            await asyncio.wait(requests, timeout=_LAST_WORD_SECONDS)


def bind(hostname: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in hostname else socket.AF_INET
    # Asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((hostname, port))
    except OSError as error:
        listener.close()
        raise InvalidRequestError(
            f"cannot listen on {hostname} port {port}: {error.strerror}"
        ) from error
    return listener


async def serve(
    source: ShardSource,
    limits: TokenLimits,
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[str], None],
) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP, once running requests have finished."""
    sys.setswitchinterval(_GIL_TURN_SECONDS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each connection
    batcher = Batcher(settings.validation_workers, settings.stream_interval_ms)
    supervisor = Supervisor(batcher, source, limits, settings.max_step_seconds)
    supervising = asyncio.create_task(supervisor.run())
    started = asyncio.create_task(supervisor.started.wait())
    _on_signals(started.cancel)
    _on_hang_up(started.cancel)
    try:
        await asyncio.wait([supervising, started], return_when=asyncio.FIRST_COMPLETED)
        if supervisor.started.is_set() and not started.cancelled():
            service = _service(batcher, settings)
            if service.learns and isinstance(source, str):  # a shard of our own has said so itself
                logger.warning("The shard learns from its traffic, so it stores users' prompts")
            server = HttpServer(service)
            _on_signals(lambda: _wind_down(server))
            _on_hang_up(lambda: setattr(server, "should_exit", True))  # a terminal may send two
            supervising.add_done_callback(lambda _: _wind_down(server))
            gc.freeze()  # or each full collection would pause all streams to walk the libraries
            listener.listen(server.config.backlog)
            on_ready(batcher.shard.model.model_id)
            await server.serve([listener])
    finally:
        supervising.cancel()
        with suppress(asyncio.CancelledError):
            await supervising


def _service(batcher: Batcher, settings: Settings) -> Service:
    if settings.generation_config == "none":
        return Service(batcher, settings)
    if batcher.shard.model.revision == 0:
        raise InvalidRequestError("--generation-config auto needs a newer shard")
    defaults = checkpoint_defaults(batcher.shard.model.generation_config_json)
    logger.info("The checkpoint's sampling defaults are %s", json.dumps(defaults))
    return Service(batcher, settings, defaults)


def _on_hang_up(act: Callable[[], object]) -> None:
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, act)


def _on_signals(act: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, act)


def _wind_down(server: HttpServer) -> None:
    """Drains. The second time, it stops waiting for that."""
    server.force_exit = server.should_exit
    server.should_exit = True
