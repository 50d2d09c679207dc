"""Serves an engine on a Unix socket."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Watermark
from tgi_eagle.shard.eagle_service import EagleService
from tgi_eagle.shard.generate_service import GenerateService
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire.transport import CHANNEL_OPTIONS, socket_path

_CALL_THREADS = 32  # well above the most checks that our router runs at once
_GRACE_SECONDS = 5


@contextmanager
def serving(engine: Engine, uds_path: str, options: ModelOptions) -> Iterator[None]:
    """The socket's file appears when the shard is ready, which is the sign that launchers await."""
    path = Path(socket_path(uds_path))
    _refuse_live_socket(path)
    reader = RequestReader(engine, Watermark(options.watermark_gamma, options.watermark_delta))
    generate = GenerateService(engine, reader, f"unix://{path}", options.max_step_seconds)
    extras = EagleService(engine, reader, generate.batches)
    server = grpc.server(ThreadPoolExecutor(_CALL_THREADS, "call"), options=CHANNEL_OPTIONS)
    generate_pb2_grpc.add_TextGenerationServiceServicer_to_server(generate, server)
    eagle_pb2_grpc.add_EagleServiceServicer_to_server(extras, server)
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise SetupError(
            f"{path}: cannot listen there; its folder must exist, and the path must be short"
        ) from error
    server.start()
    try:
        yield
    finally:
        server.stop(_GRACE_SECONDS).wait()
        path.unlink(missing_ok=True)


def _refuse_live_socket(path: Path) -> None:
    """gRPC would silently take it over."""
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == 0:
            raise SetupError(f"{path}: another process is listening there")
