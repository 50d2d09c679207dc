"""TGI's batches, which a router names by id, as groups of the engine loop's output streams."""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import StepOutput
from tgi_eagle.shard import messages
from tgi_eagle.shard.engine_loop import EngineLoop, OutputStream
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

logger = logging.getLogger(__name__)

Batch = dict[int, OutputStream]  # by the router's request ids


class BatchError(Exception):
    """A call names batches or requests in a way that makes no sense."""


@dataclass
class Collected:
    generations: list[v3.Generation] = field(default_factory=list)
    reports: eagle.StepReports = field(default_factory=eagle.StepReports)
    batch: v3.CachedBatch | None = None
    forward_ns: int = 0
    decode_ns: int = 0


class Batches:
    """Safe across threads."""

    def __init__(self, engine: Engine, loop: EngineLoop) -> None:
        self._engine = engine
        self._loop = loop
        self._batches: dict[int, Batch] = {}
        self._lock = threading.Lock()

    @property
    def requests(self) -> int:
        """How many have not been reported as finished."""
        with self._lock:
            return sum(map(len, self._batches.values()))

    def clear(self, batch_ids: list[int] | None = None) -> None:
        """Forgets some batches, or by default all, with the cached prefixes and images."""
        for batch_id in list(self._batches) if batch_ids is None else batch_ids:
            self.keep(batch_id, ())
        if batch_ids is None:
            self._loop.submit(self._engine.reset_caches).result()

    def keep(self, batch_id: int, request_ids: Collection[int]) -> v3.CachedBatch:
        """Aborts the batch's other requests, and returns once their pages are free."""
        with self._lock:
            batch = self._batches.pop(batch_id, {})
            dropped = [batch.pop(request_id) for request_id in batch.keys() - set(request_ids)]
            if batch:
                self._batches[batch_id] = batch
            kept = _cached_batch(batch_id, batch)
        if dropped:
            self._loop.abort(dropped).result()
        return kept

    def merge(
        self, batch_id: int, running_ids: list[int], arrivals: Mapping[int, OutputStream]
    ) -> None:
        """Puts the running batches and the new requests under `batch_id`."""
        if batch_id not in running_ids:
            self.clear([batch_id])  # a restarted router counts its ids from the start
        with self._lock:
            if unknown := set(running_ids) - self._batches.keys():
                raise BatchError(f"batch {min(unknown)} is not in the cache")
            request_ids = [*arrivals, *(i for each in running_ids for i in self._batches[each])]
            if len(set(request_ids)) < len(request_ids):
                raise BatchError("two requests in one batch have the same id")
            merged: Batch = {}
            for running in running_ids:
                merged |= self._batches.pop(running)
            self._batches[batch_id] = merged | dict(arrivals)

    def collect(
        self, batch_id: int, after_step: int | None = None, burst_seconds: float = 0
    ) -> Collected:
        """A request has one Generation for each step, and without a burst one at most."""
        with self._lock:
            batch = dict(self._batches.get(batch_id, {}))
        outputs, forward_ns = self._loop.collect(batch.values(), after_step, burst_seconds)
        started, collected = time.perf_counter_ns(), Collected(forward_ns=forward_ns)
        for (request_id, stream), own in zip(batch.items(), outputs, strict=True):
            for output in own:
                self._write(collected, request_id, stream, output)
        with self._lock:
            unfinished = self._batches.pop(batch_id, {})
            for request_id in collected.reports.by_request:
                unfinished.pop(request_id, None)
            if unfinished:
                self._batches[batch_id] = unfinished
                collected.batch = _cached_batch(batch_id, unfinished)
        collected.decode_ns = time.perf_counter_ns() - started
        return collected

    def _write(
        self, collected: Collected, request_id: int, stream: OutputStream, output: StepOutput
    ) -> None:
        completion = output.completion
        if completion and completion.error:
            logger.warning("Request %d failed: %r", request_id, completion.error)
            self._engine.statistics.failed_requests += 1
            eos_token_id = min(self._engine.target.eos_token_ids, default=0)
            generation = messages.write_failure(request_id, eos_token_id, completion.tokens)
        else:
            assert stream.request is not None
            generation = messages.write_generation(request_id, stream.request, output)
        collected.generations.append(generation)
        if completion:
            collected.reports.by_request[request_id].CopyFrom(messages.write_report(completion))


def _cached_batch(batch_id: int, batch: Batch) -> v3.CachedBatch:
    requests = [stream.request for stream in batch.values() if stream.request]
    return v3.CachedBatch(
        id=batch_id,
        request_ids=batch,
        size=len(batch),
        max_tokens=sum(len(request.prompt.tokens) + request.max_new_tokens for request in requests),
        # TGI's router takes these off its prefill budget. Told of a long prompt's remaining
        # tokens, it would hold short requests back, whereas the scheduler lets them pass.
        current_tokens=len(batch),
    )
