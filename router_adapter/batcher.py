"""Continuous batching: new requests join the running batch at its next step."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from router_adapter import messages
from router_adapter.errors import GenerationError, OverloadedError, RouterError
from router_adapter.jobs import Job, Update
from router_adapter.shard_client import ShardClient, Stepped
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

logger = logging.getLogger(__name__)

MAX_CONCURRENT_REQUESTS = 128
_CONCURRENT_CHECKS = 4  # each takes one of the shard's threads, and steps must still find one


@dataclass
class _Entry:
    request: v3.Request
    options: eagle.Options
    prompt_tokens: int
    updates: asyncio.Queue[Update | RouterError] = field(default_factory=asyncio.Queue)
    characters_sent: int = 0

    def read(self, generation: v3.Generation, report: eagle.Report | None) -> Update | RouterError:
        if report is not None and report.error:
            return GenerationError(report.error)
        tokens = messages.read_tokens(generation)
        self.characters_sent += sum(len(token.text) for token in tokens if not token.special)
        if report is None:
            return Update(tokens, None)
        counts = (self.prompt_tokens, self.characters_sent)
        return Update(tokens, messages.read_ending(generation.generated_text, report, *counts))


class Batcher:
    def __init__(self, shard: ShardClient) -> None:
        self.shard = shard
        self._ids = count()
        self._concurrent = 0
        self._checks = asyncio.Semaphore(_CONCURRENT_CHECKS)
        self._arrival = asyncio.Event()
        self._waiting: dict[int, _Entry] = {}
        self._running: dict[int, _Entry] = {}

    async def generate(self, job: Job) -> AsyncGenerator[Update]:
        """Yields an empty update on admission, then one a step. Closing it cancels the job."""
        if self._concurrent >= MAX_CONCURRENT_REQUESTS:
            raise OverloadedError(f"the limit of {MAX_CONCURRENT_REQUESTS} requests is reached")
        request_id = next(self._ids)
        self._concurrent += 1
        try:
            check = messages.write_check(job, request_id)
            checked = await self._check(check)
            entry = _Entry(checked.request, check.options, checked.prompt_tokens)
            self._waiting[request_id] = entry
            self._arrival.set()
            update: Update | RouterError = Update([], None)
            while not isinstance(update, RouterError):
                yield update
                if update.ending:
                    return
                update = await entry.updates.get()
            raise update
        finally:
            self._concurrent -= 1
            self._waiting.pop(request_id, None)
            self._running.pop(request_id, None)

    async def run(self) -> None:
        """Drives the shard until cancelled."""
        while True:
            await self._arrival.wait()
            self._arrival.clear()
            try:
                await self._run_until_idle()
            except Exception as error:  # this loop must outlive anything, or requests would hang
                logger.error(
                    "A step failed: %s", error, exc_info=not isinstance(error, RouterError)
                )
                for entry in self._running.values():
                    entry.updates.put_nowait(GenerationError(str(error)))
                self._running.clear()
                with suppress(RouterError):
                    await self.shard.clear()
                self._arrival.set()

    async def _check(self, request: eagle.CheckRequest) -> eagle.CheckResponse:
        """The shard's thread works on if the client leaves, so the turn lasts until it is done."""

        def end_turn(call: asyncio.Task[eagle.CheckResponse]) -> None:
            self._checks.release()
            if not call.cancelled():
                call.exception()  # retrieved, in case nobody is waiting any more

        await self._checks.acquire()
        call = asyncio.create_task(self.shard.check(request))
        call.add_done_callback(end_turn)
        return await asyncio.shield(call)

    async def _run_until_idle(self) -> None:
        batch = None
        while True:
            if batch is not None and batch.size != len(self._running):
                batch = await self.shard.keep(batch, list(self._running))
            if self._waiting:
                stepped = await self._prefill(batch)
            elif batch is not None:
                stepped = await self.shard.decode(batch)
            else:
                return
            self._deliver(stepped)
            batch = stepped.batch

    async def _prefill(self, running: v3.CachedBatch | None) -> Stepped:
        entries, self._waiting = self._waiting, {}
        self._running |= entries
        requests = [entry.request for entry in entries.values()]
        batch = v3.Batch(id=next(self._ids), requests=requests, size=len(requests))
        options = eagle.BatchOptions(by_request={i: entry.options for i, entry in entries.items()})
        return await self.shard.prefill(batch, options, running)

    def _deliver(self, stepped: Stepped) -> None:
        for generation in stepped.generations:
            entry = self._running.get(generation.request_id)
            if entry is None:  # cancelled during the step
                continue
            report = stepped.reports.get(generation.request_id)
            if report is not None:
                del self._running[generation.request_id]
            entry.updates.put_nowait(entry.read(generation, report))
