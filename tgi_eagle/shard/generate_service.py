"""The calls of generate.v3."""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc

from tgi_eagle.core.errors import RankLostError, SetupError, one_line
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.warm_up import fill_memory
from tgi_eagle.shard.batches import BatchError, Batches, Collected
from tgi_eagle.shard.engine_loop import ROUTER_TURN_SECONDS, EngineLoop, OutputStream, StepError
from tgi_eagle.shard.preparation import Arrival, Preparer
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import OPTIONS_KEY, REPORTS_KEY

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5


class GenerateService:
    """Calls arrive on many threads."""

    def __init__(
        self, engine: Engine, reader: RequestReader, url: str, max_step_seconds: int
    ) -> None:
        self.loop = EngineLoop(engine)
        self.batches = Batches(engine, self.loop)
        self.preparer = Preparer(engine, reader, self.loop)
        self._engine = engine
        self._reader = reader
        self._url = url
        self._max_step_seconds = max_step_seconds
        self._default_prefill_tokens = engine.limits.max_prefill_tokens

    def close(self) -> None:
        self.loop.submit(self._engine.target.decoder.shutdown)
        self.loop.close(_CLOSE_SECONDS)

    def Health(self, request: v3.HealthRequest, context: grpc.ServicerContext) -> v3.HealthResponse:
        if time.monotonic() - self.loop.busy_since > self._max_step_seconds:
            context.abort(grpc.StatusCode.UNAVAILABLE, "a step is stuck")
        decoder = self._engine.target.decoder
        if decoder.group.size > 1 and self.loop.busy_since == math.inf:
            self.loop.submit(decoder.ping)  # or an idle shard would never miss a rank
        return v3.HealthResponse()

    def Info(self, request: v3.InfoRequest, context: grpc.ServicerContext) -> v3.InfoResponse:
        return v3.InfoResponse(
            requires_padding=False,
            dtype=str(self._engine.target.backend.dtype),
            device_type=self._engine.target.backend.device.type,
            speculate=self._engine.limits.speculate,
            support_chunking=True,
            use_prefix_caching=False,  # the router's keys ignore images
            attention_impl="paged",
            block_size=self._engine.kv_cache.page_size,
        )

    def ServiceDiscovery(
        self, request: v3.ServiceDiscoveryRequest, context: grpc.ServicerContext
    ) -> v3.ServiceDiscoveryResponse:
        """Only the first rank takes calls, and it leads the others."""
        return v3.ServiceDiscoveryResponse(urls=[self._url])

    def ClearCache(
        self, request: v3.ClearCacheRequest, context: grpc.ServicerContext
    ) -> v3.ClearCacheResponse:
        batch_ids = [request.id] if request.HasField("id") else None
        with self._as_status(context):
            self.batches.clear(batch_ids)
        return v3.ClearCacheResponse()

    def FilterBatch(
        self, request: v3.FilterBatchRequest, context: grpc.ServicerContext
    ) -> v3.FilterBatchResponse:
        with self._as_status(context):
            batch = self.batches.keep(request.batch_id, request.request_ids)
        return v3.FilterBatchResponse(batch=batch)

    def Warmup(self, request: v3.WarmupRequest, context: grpc.ServicerContext) -> v3.WarmupResponse:
        """The router's batch is not run: it has too small a picture to measure memory with."""
        budget = request.max_prefill_tokens or self._default_prefill_tokens
        with self._as_status(context):
            self.batches.clear()
            self.loop.submit(lambda: self._set_prefill_tokens(budget)).result()
        widest = self._engine.limits
        total = request.max_total_tokens or widest.max_total_tokens
        prompt = request.max_input_tokens or total - 1
        if total > widest.max_total_tokens:
            is_context = widest.max_total_tokens == self._engine.target.spec.max_positions
            bound = "model's context" if is_context else "cache"
            problem = f"exceeds the {widest.max_total_tokens} tokens of the {bound}"
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"max-total-tokens {total} {problem}")
        if not 0 < prompt < total:
            problem = (
                f"max-input-tokens {prompt} must be above 0 and below max-total-tokens {total}"
            )
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)

        self._reader.max_input_tokens, self._reader.max_total_tokens = prompt, total
        # TGI's router rounds to pages, adds the draft nodes and keeps a page back. With less than
        # this, it would leave a request of the greatest length in its queue for ever.
        # It also refuses to start with a prefill budget above the capacity.
        admission = total + widest.speculate + 2 * self._engine.kv_cache.page_size
        return v3.WarmupResponse(
            max_supported_total_tokens=max(
                widest.cache_tokens, admission, request.max_prefill_tokens
            ),
            max_input_tokens=prompt,
            max_total_tokens=total,
        )

    def Prefill(
        self, request: v3.PrefillRequest, context: grpc.ServicerContext
    ) -> v3.PrefillResponse:
        started = time.perf_counter_ns()
        options = eagle.BatchOptions.FromString(_options_metadata(context) or b"").by_request
        arrivals = [Arrival(m, options[m.id], OutputStream()) for m in request.batch.requests]
        streams = {arrival.message.id: arrival.stream for arrival in arrivals}
        running = [request.cached_batch.id] if request.HasField("cached_batch") else []
        with self._as_status(context, request.batch.id, *running):
            if len(streams) < len(arrivals):
                raise BatchError("two new requests have the same id")
            self.batches.merge(request.batch.id, running, streams)
            concat_ns = time.perf_counter_ns() - started if running else None
            steps_before = self.loop.steps_begun
            # What takes longer joins later, and the running answers do not wait for it.
            wait(self.preparer.start(arrivals), ROUTER_TURN_SECONDS)
            collected = self.batches.collect(request.batch.id, after_step=steps_before)
        return v3.PrefillResponse(**_response(context, collected, started), concat_ns=concat_ns)

    def Decode(self, request: v3.DecodeRequest, context: grpc.ServicerContext) -> v3.DecodeResponse:
        started = time.perf_counter_ns()
        running = [batch.id for batch in request.batches]
        burst = eagle.BatchOptions.FromString(_options_metadata(context) or b"").burst_seconds
        with self._as_status(context, *running):
            if not running:
                raise BatchError("Decode needs at least one batch")
            self.batches.merge(running[0], running, {})
            concat_ns = time.perf_counter_ns() - started if len(running) > 1 else None
            collected = self.batches.collect(running[0], burst_seconds=burst)
        return v3.DecodeResponse(**_response(context, collected, started), concat_ns=concat_ns)

    def _set_prefill_tokens(self, prefill_tokens: int) -> None:
        engine = self._engine
        limits = replace(engine.limits, max_prefill_tokens=prefill_tokens)
        if limits.fills_memory and limits != engine.limits:
            fill_memory(engine, limits)
        else:
            engine.configure(limits)

    @contextmanager
    def _as_status(self, context: grpc.ServicerContext, *batch_ids: int) -> Iterator[None]:
        """If a call fails, the router gives up on every request in it, and so do we."""
        try:
            yield
        except RankLostError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Exception as error:
            self.batches.clear(list(batch_ids))
            if isinstance(error, BatchError | SetupError):
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            if not isinstance(error, StepError):  # which is in the log already
                logger.exception("A call failed")
            context.abort(grpc.StatusCode.INTERNAL, one_line(error))


def _response(context: grpc.ServicerContext, collected: Collected, started: int) -> dict[str, Any]:
    """The fields that PrefillResponse and DecodeResponse share. The reports go in the trailer."""
    if collected.reports.by_request and _options_metadata(context) is not None:
        context.set_trailing_metadata(((REPORTS_KEY, collected.reports.SerializeToString()),))
    return {
        "generations": collected.generations,
        "batch": collected.batch,
        "forward_ns": collected.forward_ns,
        "decode_ns": collected.decode_ns,
        "total_ns": time.perf_counter_ns() - started,
    }


def _options_metadata(context: grpc.ServicerContext) -> bytes | None:
    value = dict(context.invocation_metadata()).get(OPTIONS_KEY)
    return value if isinstance(value, bytes) else None
