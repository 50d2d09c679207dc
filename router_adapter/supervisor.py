"""Keeps a shard behind the batcher, and replaces one that dies or freezes."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from router_adapter.batcher import Batcher
from router_adapter.errors import RouterError, ShardExitedError
from router_adapter.launcher import Shard, start_shard
from router_adapter.settings import ShardSource, TokenLimits

logger = logging.getLogger(__name__)

_PING_INTERVAL_SECONDS = 2
_PING_SECONDS = 30
_FAILED_STARTS_TO_GIVE_UP = 3


class Supervisor:
    def __init__(
        self, batcher: Batcher, source: ShardSource, limits: TokenLimits, step_seconds: float
    ) -> None:
        self.started = asyncio.Event()  # set when the first shard is ready
        self._batcher = batcher
        self._source = source
        self._limits = limits
        self._step_seconds = step_seconds

    async def run(self) -> NoReturn:
        """Until it is cancelled, the first shard fails to start, or replacements keep failing."""
        failed_starts = 0
        while True:
            try:
                async with start_shard(self._source, self._limits, self._step_seconds) as shard:
                    failed_starts = 0
                    await self._serve_from(shard)
            except RouterError as error:
                failed_starts += 1
                if not self.started.is_set() or failed_starts == _FAILED_STARTS_TO_GIVE_UP:
                    raise
                logger.error("A new shard did not start: %s", error)
                await asyncio.sleep(failed_starts)

    async def _serve_from(self, shard: Shard) -> None:
        with self._batcher.attached(shard.client) as driving:
            if self.started.is_set():
                logger.info("A new shard is ready")
            self.started.set()
            watches = [*map(asyncio.create_task, [self._ping(shard), *map(_exit, shard.processes)])]
            try:
                await asyncio.wait([driving, *watches], return_when=asyncio.FIRST_COMPLETED)
            finally:
                causes = [task.exception() for task in (driving, *watches) if not task.cancel()]
        logger.error("Restarting, because %s", causes[-1])
        for process in shard.processes:
            with suppress(ProcessLookupError):
                process.kill()  # a frozen one would ignore anything gentler

    async def _ping(self, shard: Shard) -> None:
        while True:
            await asyncio.sleep(_PING_INTERVAL_SECONDS)
            await shard.client.health(min(_PING_SECONDS, self._step_seconds))


async def _exit(process: asyncio.subprocess.Process) -> None:
    raise ShardExitedError(await process.wait())
