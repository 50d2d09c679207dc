"""Continuous batching: queued requests join the running batch at its next step."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TypeVar

from google.protobuf.field_mask_pb2 import FieldMask

from router_adapter import messages
from router_adapter.entry import Entry, Outbox
from router_adapter.errors import (
    ClientLeftError,
    GenerationError,
    RouterError,
    ShardLostError,
    UnhealthyError,
)
from router_adapter.jobs import Job, Update
from router_adapter.messages import Checked
from router_adapter.metrics import Metrics
from router_adapter.settings import Settings
from router_adapter.shard_client import ShardClient, Stepped
from router_adapter.workers import in_worker
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

logger = logging.getLogger(__name__)

MAX_UNREAD_UPDATES = 4096  # of one request, beyond what its socket's buffers hold
MAX_RUNNING_GRAMMARS = 128  # each is a process beside the shard
_POLL_SECONDS = 0.1
_PREFILL_BYTES = 4 << 20  # of one call, beside its first request
_WITHOUT_INPUT = FieldMask(
    paths=[field.name for field in v3.Request.DESCRIPTOR.fields if field.name != "input_chunks"]
)
_LIGHT_CHARACTERS = 16_384
# On few cores, the router's turn after every step would take a fifth of the time.
_CPU_BURST_SECONDS = 0.1
_RESTARTING = "the shard is restarting"

Result = TypeVar("Result")


class Batcher:
    def __init__(
        self,
        validation_workers: int = Settings.validation_workers,
        stream_interval_ms: int | None = Settings.stream_interval_ms,
    ) -> None:
        self.waiting: dict[int, Entry] = {}
        self.running: dict[int, Entry] = {}
        self.metrics = Metrics()
        self.metrics.queue_size.set_function(lambda: len(self.waiting))
        self.metrics.batch_size.set_function(lambda: len(self.running))
        self.metrics.batch_tokens.set_function(self._expected_tokens)
        self._shard: ShardClient | None = None
        self._ids = count()
        self._stream_interval_ms = stream_interval_ms
        self._workers = asyncio.Semaphore(validation_workers)
        # For short texts, which would otherwise wait behind large pictures and slow grammars.
        self._light_workers = asyncio.Semaphore(validation_workers)
        # For videos, which would otherwise keep pictures waiting for many seconds.
        self._video_workers = asyncio.Semaphore(validation_workers)
        self._abandoned_turns: set[asyncio.Task[None]] = set()
        self._arrival = asyncio.Event()

    @property
    def shard(self) -> ShardClient:
        if self._shard is None:
            raise UnhealthyError(_RESTARTING)
        return self._shard

    @property
    def _burst_seconds(self) -> float:
        if self._stream_interval_ms is not None:
            return self._stream_interval_ms / 1000
        return _CPU_BURST_SECONDS if self.shard.device_type == "cpu" else 0.0

    @contextmanager
    def attached(self, shard: ShardClient) -> Iterator[asyncio.Task[None]]:
        """Drives this shard. If it is lost, the task fails, and so does every open request."""
        self._shard = shard
        driving = asyncio.create_task(self._drive())
        try:
            yield driving
        finally:
            if not driving.cancel():
                driving.exception()  # retrieved: the requests that it ended have told it
            self._detach("the shard stopped answering")

    async def generate(self, *jobs: Job) -> AsyncGenerator[Update]:
        """Yields an empty update on admission, then each step's. Closing it cancels the jobs."""
        outbox = Outbox()
        entries: list[Entry] = []
        for job in jobs:
            checked = await self._validate(_check, job)
            for choice in range(job.choices):
                seed = messages.choice_seed(checked.request.parameters.seed, choice)
                entries.append(
                    Entry(next(self._ids), len(entries), seed, checked, outbox, job.received)
                )
        if self._shard is None:  # lost since the check
            raise UnhealthyError(_RESTARTING)
        try:
            self.waiting |= {entry.id: entry for entry in entries}
            self._arrival.set()
            yield Update(0, [])
            unfinished = len(entries)
            while unfinished:
                update = await outbox.get()
                if isinstance(update, RouterError):
                    raise update
                unfinished -= update.ending is not None
                yield update
        finally:
            for entry in entries:
                self.waiting.pop(entry.id, None)
                self.running.pop(entry.id, None)

    async def tokenize(self, job: Job) -> eagle.TokenizeResponse:
        return await self._validate(_tokenize, job)

    async def _validate(
        self, method: Callable[[ShardClient, Job], Coroutine[None, None, Result]], job: Job
    ) -> Result:
        """If the client leaves, the call is cancelled, and its turn ends once the shard stops."""
        workers = self._workers_for(job)
        await workers.acquire()
        try:
            result = await method(self.shard, job)
        except asyncio.CancelledError:
            ending = asyncio.create_task(self._end_abandoned_turn(workers))
            self._abandoned_turns.add(ending)
            ending.add_done_callback(self._abandoned_turns.discard)
            raise
        except BaseException:
            workers.release()
            raise
        workers.release()
        return result

    def _workers_for(self, job: Job) -> asyncio.Semaphore:
        if job.videos:
            return self._video_workers
        return self._light_workers if _is_light(job) else self._workers

    async def _end_abandoned_turn(self, workers: asyncio.Semaphore) -> None:
        with suppress(RouterError):
            await asyncio.sleep(_POLL_SECONDS)
            while (await self.shard.status()).abandoned_checks:
                await asyncio.sleep(_POLL_SECONDS)
        workers.release()

    def _detach(self, cause: str) -> None:
        self._shard = None
        _fail(self.running, cause)
        _fail(self.waiting, cause)

    async def _drive(self) -> None:
        try:
            while True:
                await self._arrival.wait()
                self._arrival.clear()
                await self._run_or_recover()
        except RouterError as error:
            self._detach(str(error))
            raise

    async def _run_or_recover(self) -> None:
        try:
            await self._run_until_idle()
        except ShardLostError:
            raise
        except Exception as error:  # anything else must cost the running requests at most
            logger.error("A step failed: %s", error, exc_info=not isinstance(error, RouterError))
            _fail(self.running, str(error))
            await self.shard.clear()
            self._arrival.set()

    async def _run_until_idle(self) -> None:
        batch = None
        while True:
            if batch is not None and batch.size != len(self.running):
                with self.metrics.filtering():
                    batch = await self.shard.keep(batch, list(self.running))
            if admitted := self._admit():
                stepped = await self.metrics.step("prefill", self._prefill(admitted, batch))
            elif batch is not None:
                decoding = self.shard.decode(batch, self._burst_seconds)
                stepped = await self.metrics.step("decode", decoding)
            elif self.running:
                raise GenerationError("the shard dropped a request")
            else:
                return
            self._deliver(stepped)
            batch = stepped.batch

    def _admit(self) -> list[Entry]:
        """The oldest waiting entries that the shard has room for, and that fit in one call."""
        if not self.waiting:
            return []
        model = self.shard.model
        admitted: list[Entry] = []
        # With sliding windows, one request may be longer than the cache.
        room = max(model.cache_tokens, self.shard.limits.max_total_tokens)
        room -= self._expected_tokens()
        call_bytes = 0
        running_prompts = {id(entry.checked) for entry in self.running.values()}
        grammars = sum(entry.checked.has_grammar for entry in self.running.values())
        for request_id, entry in list(self.waiting.items()):
            if entry.checked.has_grammar and grammars >= MAX_RUNNING_GRAMMARS:
                continue
            if admitted and not entry.shares_prompt_with(admitted[-1]):
                if call_bytes + entry.checked.size_bytes > _PREFILL_BYTES:
                    continue  # small requests pass it, and it leads a later call
                call_bytes += entry.checked.size_bytes
            room -= entry.expected_answer_tokens
            if id(entry.checked) not in running_prompts:
                running_prompts.add(id(entry.checked))
                room -= entry.checked.prompt_tokens
            if self.running and (room < 0 or len(self.running) == model.max_batch_size):
                break
            grammars += entry.checked.has_grammar
            entry.started = time.monotonic()
            self.running[request_id] = self.waiting.pop(request_id)
            admitted.append(entry)
        return admitted

    def _expected_tokens(self) -> int:
        """The KV cache that the running entries need. A job's choices share their prompt."""
        entries = self.running.values()
        prompts = {id(entry.checked): entry.checked.prompt_tokens for entry in entries}
        return sum(prompts.values()) + sum(entry.expected_answer_tokens for entry in entries)

    async def _prefill(self, entries: list[Entry], running: v3.CachedBatch | None) -> Stepped:
        self.metrics.admitted(entries, joining=running is not None)
        call, options = v3.PrefillRequest(cached_batch=running), eagle.BatchOptions()
        call.batch.id, call.batch.size = next(self._ids), len(entries)
        # Sending a video again would hold up every running answer, so it is the last resort.
        with_videos = {e.checked.options.prepared_id for e in entries if e.checked.videos}
        dropped = with_videos - await self.shard.reserve(with_videos) if with_videos else set()
        for index, entry in enumerate(entries):
            request = call.batch.requests.add()
            if index and entry.shares_prompt_with(entries[index - 1]):
                _WITHOUT_INPUT.MergeMessage(entry.checked.request, request)
            else:
                request.CopyFrom(entry.checked.request)
                if entry.checked.options.prepared_id in dropped:
                    await in_worker(messages.add_videos, request, entry.checked.videos)
            request.id, request.parameters.seed = entry.id, entry.seed
            options.by_request[entry.id].CopyFrom(entry.checked.options)
        return await self.shard.prefill(call, options)

    def _deliver(self, stepped: Stepped) -> None:
        by_request: dict[int, list[v3.Generation]] = defaultdict(list)
        for generation in stepped.response.generations:
            by_request[generation.request_id].append(generation)
        for request_id, generations in by_request.items():
            entry = self.running.get(request_id)
            if entry is None:  # cancelled during the step
                continue
            update = entry.read(generations, stepped.reports.get(request_id))
            if entry.outbox.qsize() >= MAX_UNREAD_UPDATES:
                update = ClientLeftError(f"the client fell {MAX_UNREAD_UPDATES} events behind")
            if isinstance(update, Update):
                self.metrics.delivered(entry, update)
            if isinstance(update, RouterError) or update.ending:
                del self.running[request_id]
            entry.outbox.put_nowait(update)


def _is_light(job: Job) -> bool:
    is_text = all(isinstance(part, str) for part in job.parts)
    has_more = job.grammar or job.tools or job.token_ids
    return is_text and not has_more and job.characters <= _LIGHT_CHARACTERS


async def _check(shard: ShardClient, job: Job) -> Checked:
    check = await in_worker(messages.write_check, job, shard.model.revision)
    return await in_worker(messages.read_checked, job, check, await shard.check(check))


async def _tokenize(shard: ShardClient, job: Job) -> eagle.TokenizeResponse:
    check = await in_worker(messages.write_check, job, shard.model.revision)
    return await shard.tokenize(check.request)


def _fail(entries: dict[int, Entry], cause: str) -> None:
    for entry in entries.values():
        entry.outbox.put_nowait(GenerationError(cause))
    entries.clear()
