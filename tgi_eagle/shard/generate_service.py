"""The calls of generate.v3."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import grpc

from tgi_eagle.core.errors import RankLostError, RequestError, SetupError, one_line
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.warm_up import fill_memory
from tgi_eagle.shard.batches import BatchError, Batches
from tgi_eagle.shard.reader import RequestReader
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import OPTIONS_KEY, REPORTS_KEY

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5

Result = TypeVar("Result")


class GenerateService:
    """Calls arrive on many threads. All that touches the cache runs on one, in order."""

    def __init__(
        self, engine: Engine, reader: RequestReader, url: str, max_step_seconds: int
    ) -> None:
        self.batches = Batches(engine)
        self._engine = engine
        self._reader = reader
        self._url = url
        self._max_step_seconds = max_step_seconds
        self._default_prefill_tokens = engine.limits.max_prefill_tokens
        self._engine_thread = ThreadPoolExecutor(1, "engine")
        self._busy_since = math.inf
        self.breakdown = Future[RankLostError]()  # once it has a result, the shard must end

    def close(self) -> None:
        if not self.breakdown.done():
            with suppress(RankLostError, TimeoutError):
                self._engine_thread.submit(self._engine.target.decoder.shutdown).result(
                    _CLOSE_SECONDS
                )

    def Health(self, request: v3.HealthRequest, context: grpc.ServicerContext) -> v3.HealthResponse:
        if time.monotonic() - self._busy_since > self._max_step_seconds:
            context.abort(grpc.StatusCode.UNAVAILABLE, "a step is stuck")
        decoder = self._engine.target.decoder
        if decoder.group.size > 1 and self._busy_since == math.inf:
            self._submit(decoder.ping)  # or an idle shard would never miss a rank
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
            block_size=self._engine.pool.page_size,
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
        self._in_turn(context, lambda: self.batches.clear(batch_ids))
        return v3.ClearCacheResponse()

    def FilterBatch(
        self, request: v3.FilterBatchRequest, context: grpc.ServicerContext
    ) -> v3.FilterBatchResponse:
        batch_id, kept = request.batch_id, request.request_ids
        batch = self._in_turn(context, lambda: self.batches.keep(batch_id, kept))
        return v3.FilterBatchResponse(batch=batch)

    def Warmup(self, request: v3.WarmupRequest, context: grpc.ServicerContext) -> v3.WarmupResponse:
        """The router's batch is not run: it has too small a picture to measure memory with."""
        budget = request.max_prefill_tokens or self._default_prefill_tokens
        self._in_turn(context, lambda: self._start_over(budget))
        widest = self._engine.limits
        total = request.max_total_tokens or widest.max_total_tokens
        prompt = request.max_input_tokens or total - 1
        if total > widest.max_total_tokens:
            bound = "cache" if widest.max_total_tokens == widest.cache_tokens else "model's context"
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
        admission = total + widest.speculate + 2 * self._engine.pool.page_size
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
        arrivals = {
            message.id: self._read(message, options[message.id])
            for message in request.batch.requests
        }
        running = [request.cached_batch.id] if request.HasField("cached_batch") else []
        if len(arrivals) < len(request.batch.requests):
            self._in_turn(context, lambda: self.batches.clear(running))
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "two new requests have the same id")
        return v3.PrefillResponse(
            **self._step(context, started, request.batch.id, running, arrivals)
        )

    def Decode(self, request: v3.DecodeRequest, context: grpc.ServicerContext) -> v3.DecodeResponse:
        started = time.perf_counter_ns()
        running = [batch.id for batch in request.batches]
        if not running:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Decode needs at least one batch")
        burst = eagle.BatchOptions.FromString(_options_metadata(context) or b"").burst_seconds
        return v3.DecodeResponse(**self._step(context, started, running[0], running, {}, burst))

    def _start_over(self, prefill_tokens: int) -> None:
        engine = self._engine
        self.batches.clear()
        if engine.limits.fills_memory and prefill_tokens != engine.limits.max_prefill_tokens:
            fill_memory(engine, prefill_tokens)
        engine.limits = replace(engine.limits, max_prefill_tokens=prefill_tokens)

    def _read(self, message: v3.Request, options: eagle.Options) -> Request | RequestError:
        try:
            request = self._reader.read(message, options)
        except RequestError as error:
            return RequestError(str(error))  # its traceback would keep the whole batch alive
        except Exception as error:
            logger.exception("Request %d could not be read", message.id)
            return RequestError(f"the request could not be read: {one_line(error)}")
        # TGI's router may have counted an image short, and promised more room than there is.
        room = self._engine.limits.max_total_tokens - len(request.prompt.tokens)
        return (
            replace(request, max_new_tokens=room) if 0 < room < request.max_new_tokens else request
        )

    def _step(
        self,
        context: grpc.ServicerContext,
        started: int,
        batch_id: int,
        running: list[int],
        arrivals: dict[int, Request | RequestError],
        burst_seconds: float = 0,
    ) -> dict[str, Any]:
        """The fields that PrefillResponse and DecodeResponse share."""
        result = self._in_turn(
            context, lambda: self.batches.step(batch_id, running, arrivals, burst_seconds)
        )
        if result.reports.by_request and _options_metadata(context) is not None:
            context.set_trailing_metadata(((REPORTS_KEY, result.reports.SerializeToString()),))
        total_ns = time.perf_counter_ns() - started
        return {
            "generations": result.generations,
            "batch": result.batch,
            "forward_ns": result.forward_ns,
            "decode_ns": total_ns - result.forward_ns,
            "concat_ns": result.merge_ns if len(running) + bool(arrivals) > 1 else None,
            "total_ns": total_ns,
        }

    def _submit(self, work: Callable[[], Result]) -> Future[Result]:
        def watched() -> Result:
            if self.breakdown.done():
                raise self.breakdown.result()
            self._busy_since = time.monotonic()
            try:
                return work()
            except RankLostError as error:
                self.breakdown.set_result(error)
                raise
            finally:
                self._busy_since = math.inf

        return self._engine_thread.submit(watched)

    def _in_turn(self, context: grpc.ServicerContext, work: Callable[[], Result]) -> Result:
        try:
            return self._submit(work).result()
        except (BatchError, SetupError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except RankLostError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Exception as error:
            logger.exception("A step failed")
            context.abort(grpc.StatusCode.INTERNAL, one_line(error))


def _options_metadata(context: grpc.ServicerContext) -> bytes | None:
    value = dict(context.invocation_metadata()).get(OPTIONS_KEY)
    return value if isinstance(value, bytes) else None
