"""Starts a shard's processes, connects to the first, and stops them."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from router_adapter.batcher import Batcher
from router_adapter.errors import ShardExitedError
from router_adapter.settings import ShardSource, TokenLimits
from router_adapter.shard_client import ShardClient
from tgi_eagle.wire.transport import CHANNEL_OPTIONS, Program, socket_path

logger = logging.getLogger(__name__)

_REMOTE_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 2000))
_POLL_SECONDS = 0.05
_STOP_SECONDS = 10


class Shard(NamedTuple):
    processes: list[asyncio.subprocess.Process]  # none, if somebody else runs them
    client: ShardClient


@asynccontextmanager
async def start_shard(
    source: ShardSource, limits: TokenLimits, step_seconds: float | None = None
) -> AsyncIterator[Shard]:
    async with AsyncExitStack() as stack:
        processes, address = (
            ([], source) if isinstance(source, str) else await _start(source, stack)
        )
        options = (*CHANNEL_OPTIONS, *_REMOTE_OPTIONS)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, options))
        if not processes:
            logger.info("Waiting for the shard at %s", address)
            await channel.channel_ready()
        client = ShardClient(channel, step_seconds)
        await client.warm_up(limits)
        yield Shard(processes, client)


async def _start(
    program: Program, stack: AsyncExitStack
) -> tuple[list[asyncio.subprocess.Process], str]:
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tgi-eagle-"))
    uds_path, processes = f"{folder}/shard", []
    # The ranks meet in a file and talk on the loopback interface, so they open nothing to others.
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(program.ranks))
    variables["TGI_EAGLE_RENDEZVOUS"] = f"file://{folder}/rendezvous"
    for rank in reversed(range(program.ranks)):  # so that the first is stopped first
        # In a session of its own, so that Ctrl-C reaches the router alone and streams can drain.
        process = await asyncio.create_subprocess_exec(
            *(*program.command, "--scratch-folder", folder, "--uds-path", uds_path),
            stdin=asyncio.subprocess.PIPE,
            env=variables | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            start_new_session=True,
        )
        stack.push_async_callback(_stop, process)
        processes.append(process)
    while not Path(socket_path(uds_path)).exists():
        if ended := [each.returncode for each in processes if each.returncode is not None]:
            raise ShardExitedError(ended[0])
        await asyncio.sleep(_POLL_SECONDS)
    return processes, f"unix:{socket_path(uds_path)}"


@asynccontextmanager
async def launch(program: Program) -> AsyncIterator[Batcher]:
    """A batcher with a shard of its own, for a command that ends if the shard does."""
    batcher = Batcher()
    async with start_shard(program, TokenLimits()) as shard:
        with batcher.attached(shard.client):
            yield batcher


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()
