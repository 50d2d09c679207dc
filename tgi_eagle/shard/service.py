"""The calls of generate.v3 and eagle.v1."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import grpc
import torch

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.memory import peak_memory_bytes
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request
from tgi_eagle.shard import messages
from tgi_eagle.shard.batches import BatchError, Batches
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import OPTIONS_KEY, REPORTS_KEY

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Context = grpc.ServicerContext


class ShardService:
    """Calls arrive on many threads. All that touches the cache runs on one, in order."""

    def __init__(self, engine: Engine, url: str) -> None:
        self._engine = engine
        self._url = url
        self._widest_limits = engine.limits
        self._batches = Batches(engine)
        self._engine_thread = ThreadPoolExecutor(1, "engine")

    def Health(self, request: v3.HealthRequest, context: Context) -> v3.HealthResponse:
        return v3.HealthResponse()

    def Info(self, request: v3.InfoRequest, context: Context) -> v3.InfoResponse:
        return v3.InfoResponse(
            requires_padding=False,
            dtype=str(torch.float32),
            device_type="cpu",
            speculate=self._engine.limits.speculate,
            support_chunking=True,
            use_prefix_caching=False,  # the router's keys ignore images
            attention_impl="paged",
            block_size=self._engine.pool.page_size,
        )

    def ServiceDiscovery(
        self, request: v3.ServiceDiscoveryRequest, context: Context
    ) -> v3.ServiceDiscoveryResponse:
        return v3.ServiceDiscoveryResponse(urls=[self._url])

    def ClearCache(self, request: v3.ClearCacheRequest, context: Context) -> v3.ClearCacheResponse:
        batch_ids = [request.id] if request.HasField("id") else None
        self._in_turn(context, lambda: self._batches.clear(batch_ids))
        return v3.ClearCacheResponse()

    def FilterBatch(
        self, request: v3.FilterBatchRequest, context: Context
    ) -> v3.FilterBatchResponse:
        batch_id, kept = request.batch_id, request.request_ids
        batch = self._in_turn(context, lambda: self._batches.keep(batch_id, kept))
        return v3.FilterBatchResponse(batch=batch)

    def Warmup(self, request: v3.WarmupRequest, context: Context) -> v3.WarmupResponse:
        """The router's batch is there to measure GPU memory, so on a CPU it is not run."""
        widest = self._widest_limits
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

        def apply() -> None:
            self._batches.clear()
            budget = request.max_prefill_tokens or widest.max_prefill_tokens
            self._engine.limits = replace(widest, max_total_tokens=total, max_prefill_tokens=budget)

        self._in_turn(context, apply)
        # TGI's router rounds to pages, adds the draft nodes and keeps a page back. With less than
        # this, it would leave a request of the greatest length in its queue for ever.
        admission = total + widest.speculate + 2 * self._engine.pool.page_size
        return v3.WarmupResponse(
            max_supported_total_tokens=max(widest.cache_tokens, admission),
            max_input_tokens=prompt,
            max_total_tokens=total,
        )

    def Prefill(self, request: v3.PrefillRequest, context: Context) -> v3.PrefillResponse:
        started = time.perf_counter_ns()
        options = eagle.BatchOptions.FromString(_options_metadata(context) or b"").by_request
        arrivals = {
            message.id: self._read(message, options[message.id])
            for message in request.batch.requests
        }
        running = [request.cached_batch.id] if request.HasField("cached_batch") else []
        if len(arrivals) < len(request.batch.requests):
            self._in_turn(context, lambda: self._batches.clear(running))
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "two new requests have the same id")
        return v3.PrefillResponse(
            **self._step(context, started, request.batch.id, running, arrivals)
        )

    def Decode(self, request: v3.DecodeRequest, context: Context) -> v3.DecodeResponse:
        started = time.perf_counter_ns()
        running = [batch.id for batch in request.batches]
        if not running:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Decode needs at least one batch")
        return v3.DecodeResponse(**self._step(context, started, running[0], running, {}))

    def Check(self, request: eagle.CheckRequest, context: Context) -> eagle.CheckResponse:
        message, prompter, limits = (
            request.request,
            self._engine.target.prompter,
            self._engine.limits,
        )
        stopping = message.stopping_parameters
        fill = stopping.max_new_tokens == 0
        stopping.max_new_tokens = max(stopping.max_new_tokens, 1)
        try:
            if request.messages:
                message.input_chunks.CopyFrom(messages.render_chat(request.messages, prompter))
                message.add_special_tokens = False
            checked = messages.read_request(message, request.options, prompter)
            limits.check(checked)
        except RequestError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if fill:
            stopping.max_new_tokens = limits.max_total_tokens - len(checked.prompt.tokens)
        return eagle.CheckResponse(request=message, prompt_tokens=len(checked.prompt.tokens))

    def Status(self, request: eagle.StatusRequest, context: Context) -> eagle.StatusResponse:
        engine = self._engine
        return eagle.StatusResponse(
            model_id=engine.target.model_id,
            takes_images=engine.target.prompter.takes_images,
            backend=engine.target.backend.name,
            threads=engine.target.backend.threads,
            speculate=0 if engine.head.drafter is None else engine.limits.speculate,
            draft_failures=engine.head.failures,
            cache_tokens=engine.pool.capacity,
            free_cache_tokens=engine.pool.free_slots,
            peak_memory_bytes=peak_memory_bytes(),
        )

    def _read(self, message: v3.Request, options: eagle.Options) -> Request | RequestError:
        try:
            return messages.read_request(message, options, self._engine.target.prompter)
        except RequestError as error:
            return error
        except Exception as error:
            logger.exception("Request %d could not be read", message.id)
            return RequestError(f"the request could not be read: {one_line(error)}")

    def _step(
        self,
        context: Context,
        started: int,
        batch_id: int,
        running: list[int],
        arrivals: dict[int, Request | RequestError],
    ) -> dict[str, Any]:
        """The fields that PrefillResponse and DecodeResponse share."""
        result = self._in_turn(context, lambda: self._batches.step(batch_id, running, arrivals))
        if result.reports.by_request and _options_metadata(context) is not None:
            context.set_trailing_metadata(((REPORTS_KEY, result.reports.SerializeToString()),))
        total_ns = time.perf_counter_ns() - started
        return {
            "generations": result.generations,
            "batch": result.batch,
            "forward_ns": result.forward_ns,
            "decode_ns": total_ns - result.forward_ns,
            "total_ns": total_ns,
        }

    def _in_turn(self, context: Context, work: Callable[[], Result]) -> Result:
        try:
            return self._engine_thread.submit(work).result()
        except BatchError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Exception as error:
            logger.exception("A step failed")
            context.abort(grpc.StatusCode.INTERNAL, one_line(error))


def _options_metadata(context: Context) -> bytes | None:
    value = dict(context.invocation_metadata()).get(OPTIONS_KEY)
    return value if isinstance(value, bytes) else None
