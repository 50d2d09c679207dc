"""The batches that a router names by id, and their steps. Not safe across threads."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request, Token
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.shard import messages
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

logger = logging.getLogger(__name__)

_Batch = dict[int, Sequence]  # by request id


class BatchError(Exception):
    """A call names batches or requests in a way that makes no sense."""


@dataclass
class StepResult:
    generations: list[v3.Generation] = field(default_factory=list)
    reports: eagle.StepReports = field(default_factory=eagle.StepReports)
    batch: v3.CachedBatch | None = None
    merge_ns: int = 0
    forward_ns: int = 0


class Batches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._batches: dict[int, _Batch] = {}

    @property
    def requests(self) -> int:
        """How many are unfinished. Any thread may ask."""
        return sum(map(len, list(self._batches.values())))

    def clear(self, batch_ids: list[int] | None = None) -> None:
        """Forgets some batches, or by default all, with the cached prefixes and images."""
        for batch_id in list(self._batches) if batch_ids is None else batch_ids:
            self.keep(batch_id, ())
        if batch_ids is None:
            self._engine.forget_prompts()

    def keep(self, batch_id: int, request_ids: Collection[int]) -> v3.CachedBatch:
        batch = self._batches.pop(batch_id, {})
        for request_id in batch.keys() - set(request_ids):
            self._engine.release(batch.pop(request_id))
        if batch:
            self._batches[batch_id] = batch
        return messages.write_cached_batch(batch_id, batch)

    def step(
        self,
        batch_id: int,
        running_ids: list[int],
        arrivals: Mapping[int, Request | RequestError],
        burst_seconds: float = 0,
    ) -> StepResult:
        """Merges the running batches and the new requests under `batch_id`, and steps them.

        If that fails, the router gives up on every request in the call, and so do we.
        """
        try:
            return self._step(batch_id, running_ids, arrivals, burst_seconds)
        except BaseException:
            self.clear([batch_id, *running_ids])
            raise

    def _step(
        self,
        batch_id: int,
        running_ids: list[int],
        arrivals: Mapping[int, Request | RequestError],
        burst_seconds: float = 0,
    ) -> StepResult:
        started = time.perf_counter_ns()
        batch = self._merge(batch_id, running_ids, arrivals)
        result = StepResult(merge_ns=time.perf_counter_ns() - started)
        for request_id, arrival in arrivals.items():
            try:
                if isinstance(arrival, RequestError):
                    raise RequestError(str(arrival))  # or it would hold this frame in a cycle
                batch[request_id] = self._engine.admit(arrival)
            except RequestError as error:
                self._report_failure(result, request_id, str(error))

        steps, elapsed = 0, 0.0
        while not steps or (
            not result.reports.by_request and elapsed * (steps + 1) / steps < burst_seconds
        ):
            self._advance(batch, result)
            steps, elapsed = steps + 1, (time.perf_counter_ns() - started) / 1e9
        unfinished = self.keep(batch_id, batch)
        result.batch = unfinished if unfinished.size else None
        return result

    def _advance(self, batch: _Batch, result: StepResult) -> None:
        reported = {request_id: len(sequence.answer) for request_id, sequence in batch.items()}
        started = time.perf_counter_ns()
        self._engine.step(batch.values())
        result.forward_ns += time.perf_counter_ns() - started

        for request_id, first in reported.items():
            sequence = batch[request_id]
            if sequence.error:
                self._report_failure(result, request_id, sequence.error, sequence.answer[:first])
            elif len(sequence.answer) > first:
                result.generations.append(messages.write_generation(request_id, sequence, first))
            if sequence.finish_reason:
                report, stats = result.reports.by_request[request_id], batch.pop(request_id).stats
                report.steps, report.drafted = stats.steps, stats.drafted
                report.accepted = stats.accepted
                report.cached_tokens = sequence.reused_prompt_tokens

    def _merge(self, batch_id: int, running_ids: list[int], new_ids: Collection[int]) -> _Batch:
        if unknown := set(running_ids) - self._batches.keys():
            raise BatchError(f"batch {min(unknown)} is not in the cache")
        request_ids = [*new_ids, *(i for running in running_ids for i in self._batches[running])]
        if len(set(request_ids)) < len(request_ids):
            raise BatchError("two requests in one batch have the same id")
        if batch_id not in running_ids:
            self.clear([batch_id])  # a restarted router counts its ids from the start
        merged: _Batch = {}
        for running in running_ids:
            merged |= self._batches.pop(running)
        self._batches[batch_id] = merged
        return merged

    def _report_failure(
        self, result: StepResult, request_id: int, error: str, sent: Collection[Token] = ()
    ) -> None:
        logger.warning("Request %d failed: %r", request_id, error)
        self._engine.statistics.failed_requests += 1
        eos_token_id = min(self._engine.target.eos_token_ids, default=0)
        result.generations.append(messages.write_failure(request_id, eos_token_id, sent))
        result.reports.by_request[request_id].error = error
