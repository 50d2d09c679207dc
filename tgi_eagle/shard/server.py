"""Serves an engine on a Unix socket, and on TCP if asked."""

import logging
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from tgi_eagle.core.errors import RankLostError, SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Watermark
from tgi_eagle.shard.draft_updates import DraftUpdates
from tgi_eagle.shard.eagle_service import EagleService
from tgi_eagle.shard.generate_service import GenerateService
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire.transport import CHANNEL_OPTIONS, socket_path

logger = logging.getLogger(__name__)

_CALL_THREADS = 64  # well above the most checks that our router runs at once
_GRACE_SECONDS = 5


@contextmanager
def serving(
    engine: Engine,
    uds_path: str,
    options: ModelOptions,
    tcp_address: str | None = None,
    updates: DraftUpdates | None = None,
) -> Iterator[Future[RankLostError]]:
    """Yields what tells of a breakdown. The socket's file is the sign that launchers await."""
    path = Path(socket_path(uds_path))
    _refuse_live_socket(path)
    reader = RequestReader(engine, Watermark(options.watermark_gamma, options.watermark_delta))
    generate = GenerateService(engine, reader, f"unix://{path}", options.max_step_seconds)
    learning_status = (lambda: None) if updates is None else updates.learning_status
    extras = EagleService(engine, reader, generate.batches, generate.preparer, learning_status)
    server = grpc.server(
        ThreadPoolExecutor(_CALL_THREADS, "call"),
        options=(*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)),
    )
    generate_pb2_grpc.add_TextGenerationServiceServicer_to_server(generate, server)
    eagle_pb2_grpc.add_EagleServiceServicer_to_server(extras, server)
    try:
        if tcp_address is not None:
            logger.info("Listening on TCP port %d", server.add_insecure_port(tcp_address))
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {tcp_address}; it must be a free HOST:PORT") from error
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise SetupError(
            f"{path}: cannot listen there; its folder must exist, and the path must be short"
        ) from error
    try:
        if updates is not None:
            updates.start(engine, generate.loop)
        server.start()
        yield generate.loop.breakdown
    finally:
        server.stop(_GRACE_SECONDS).wait()
        path.unlink(missing_ok=True)
        if updates is not None:
            updates.close()
        generate.close()


@contextmanager
def marked_ready(uds_path: str, rank: int) -> Iterator[None]:
    """A later rank takes no calls, but TGI's launcher waits for its socket all the same."""
    path = Path(socket_path(uds_path, rank))
    _refuse_live_socket(path)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _refuse_live_socket(path: Path) -> None:
    """gRPC would silently take it over."""
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == 0:
            raise SetupError(f"{path}: another process is listening there")
