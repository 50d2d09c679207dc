"""`tgi-eagle serve`: the router and its shard."""

import asyncio
import logging
import socket
from dataclasses import replace
from typing import Annotated

from typer import Option

from router_adapter.launcher import launch
from tgi_eagle.cli import flags
from tgi_eagle.cli.process import configure_logging
from tgi_eagle.cli.shard import shard_command
from tgi_eagle.core.errors import SetupError

logger = logging.getLogger(__name__)

_MOST = 2**31 - 1


def serve(
    # Not from TGI's HOSTNAME: shells and containers set that to the machine's own name.
    hostname: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="PORT", min=0, max=65535, help="0 picks one.")] = 3000,
    model_id: flags.ModelId = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    backend: flags.Backend = None,
    max_image_edge: flags.MaxImageEdge = None,
    draft: flags.Draft = None,
    speculate: flags.Speculate = None,
    max_total_tokens: Annotated[
        int | None,
        Option(envvar="MAX_TOTAL_TOKENS", min=2, max=_MOST, help="Of one prompt and its answer."),
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int | None,
        Option(envvar="MAX_BATCH_PREFILL_TOKENS", min=1, max=_MOST, help="Prompt tokens a step."),
    ] = None,
    max_batch_total_tokens: Annotated[
        int | None,
        Option(envvar="MAX_BATCH_TOTAL_TOKENS", min=2, max=_MOST, help="The size of the cache."),
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(envvar="MAX_BATCH_SIZE", min=1, help="Requests in one step.")
    ] = None,
) -> None:
    """Serve a model over HTTP, on TGI's routes and OpenAI's."""
    from router_adapter import server

    configure_logging(verbose=True)
    options = replace(
        flags.model_options(model_id, revision, dtype, backend, max_image_edge, draft, speculate),
        max_batch_total_tokens=max_batch_total_tokens,
        max_batch_size=max_batch_size,
    )

    async def run(listener: socket.socket) -> None:
        command = shard_command(options, verbose=True)
        async with launch(command, max_total_tokens, max_batch_prefill_tokens) as launched:
            listener.listen()
            host = f"[{hostname}]" if ":" in hostname else hostname
            logger.info(
                "Serving %s at http://%s:%d", options.model_id, host, listener.getsockname()[1]
            )
            await server.serve(launched, listener)

    with _bind(hostname, port) as listener:  # first, so that a taken port costs no model load
        asyncio.run(run(listener))


def _bind(hostname: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in hostname else socket.AF_INET
    # Asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((hostname, port))
    except OSError as error:
        listener.close()
        raise SetupError(f"cannot listen on {hostname} port {port}: {error.strerror}") from error
    return listener
