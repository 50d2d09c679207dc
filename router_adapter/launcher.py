"""Starts a shard process, connects to it, and stops it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from router_adapter.batcher import Batcher
from router_adapter.errors import ShardExitedError
from router_adapter.settings import TokenLimits
from router_adapter.shard_client import ShardClient
from tgi_eagle.wire.transport import CHANNEL_OPTIONS, socket_path

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10


class Shard(NamedTuple):
    process: asyncio.subprocess.Process
    client: ShardClient


@asynccontextmanager
async def start_shard(
    command: Sequence[str], limits: TokenLimits, step_seconds: float | None = None
) -> AsyncIterator[Shard]:
    """Runs `command --uds-path PATH`, which must exit when its standard input closes."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tgi-eagle-"))
        uds_path = f"{folder}/shard"
        # In a session of its own, so that Ctrl-C reaches the router alone and streams can drain.
        process = await asyncio.create_subprocess_exec(
            *command, "--uds-path", uds_path, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        stack.push_async_callback(_stop, process)
        while not Path(socket_path(uds_path)).exists():
            if process.returncode is not None:
                raise ShardExitedError(process.returncode)
            await asyncio.sleep(_POLL_SECONDS)

        channel = grpc.aio.insecure_channel(f"unix:{socket_path(uds_path)}", CHANNEL_OPTIONS)
        client = ShardClient(await stack.enter_async_context(channel), step_seconds)
        await client.warm_up(limits)
        yield Shard(process, client)


@asynccontextmanager
async def launch(command: Sequence[str]) -> AsyncIterator[Batcher]:
    """A batcher with a shard of its own, for a command that ends if the shard does."""
    batcher = Batcher()
    async with start_shard(command, TokenLimits()) as shard:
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
