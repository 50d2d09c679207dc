"""The router's end of generate.v3 and eagle.v1."""

import asyncio
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc

from router_adapter.errors import (
    GenerationError,
    InvalidRequestError,
    RouterError,
    ShardLostError,
    TemplateError,
)
from router_adapter.settings import TokenLimits
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import OPTIONS_KEY, REPORTS_KEY

_QUICK_SECONDS = 5  # for calls that wait for no step
_WARM_UP_SECONDS = 60


class Stepped(NamedTuple):
    response: v3.PrefillResponse | v3.DecodeResponse
    reports: Mapping[int, eagle.Report]  # of the requests that finished

    @property
    def batch(self) -> v3.CachedBatch | None:
        return self.response.batch if self.response.HasField("batch") else None


@contextmanager
def _as_router_errors(refusal: type[RouterError] = GenerationError) -> Iterator[None]:
    try:
        yield
    except (asyncio.CancelledError, grpc.aio.UsageError) as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        # Nobody cancelled us, so it was the call, by the closing of its channel.
        raise ShardLostError("the shard stopped answering") from error
    except grpc.aio.AioRpcError as error:
        match error.code():
            case grpc.StatusCode.INVALID_ARGUMENT:
                raise refusal(error.details() or "") from error
            case grpc.StatusCode.FAILED_PRECONDITION:
                raise TemplateError(error.details() or "") from error
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                raise ShardLostError("the shard did not answer in time") from error
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                raise ShardLostError("the shard stopped answering") from error
        raise GenerationError(f"the shard failed: {error.details()}") from error


class ShardClient:
    model: eagle.StatusResponse  # as it was at warm-up
    limits: v3.WarmupResponse
    device_type: str  # cpu or cuda

    def __init__(self, channel: grpc.aio.Channel, step_seconds: float | None = None) -> None:
        self._v3 = generate_pb2_grpc.TextGenerationServiceStub(channel)
        self._eagle = eagle_pb2_grpc.EagleServiceStub(channel)
        self._step_seconds = step_seconds
        self._healthy_until = 0.0

    async def warm_up(self, limits: TokenLimits) -> None:
        request = v3.WarmupRequest(
            max_input_tokens=limits.max_input_tokens,
            max_total_tokens=limits.max_total_tokens,
            max_prefill_tokens=limits.max_batch_prefill_tokens or 0,
        )
        with _as_router_errors(InvalidRequestError):
            self.limits = await self._v3.Warmup(
                request, wait_for_ready=True, timeout=max(_WARM_UP_SECONDS, self._step_seconds or 0)
            )
            info = await self._v3.Info(v3.InfoRequest())
        self.device_type = info.device_type
        self.model = await self.status()

    async def health(self, seconds: float = _QUICK_SECONDS) -> None:
        try:
            with _as_router_errors():
                await self._v3.Health(v3.HealthRequest(), timeout=seconds)
        except RouterError:
            self._healthy_until = 0.0
            raise
        self._healthy_until = time.monotonic() + _QUICK_SECONDS

    async def probe(self) -> None:
        """As `health`, but a shard that answered lately is not asked again.

        A library that holds the shard's GIL for a second must not fail an orchestrator's probe.
        """
        if time.monotonic() >= self._healthy_until:
            await self.health()

    async def status(
        self, with_history: bool = False, seconds: float | None = None
    ) -> eagle.StatusResponse:
        request = eagle.StatusRequest(with_history=with_history)
        with _as_router_errors():
            status: eagle.StatusResponse = await self._eagle.Status(request, timeout=seconds)
        return status

    async def metrics(self) -> bytes:
        with _as_router_errors():
            response = await self._eagle.Metrics(eagle.MetricsRequest(), timeout=_QUICK_SECONDS)
        return bytes(response.exposition)

    async def check(self, request: eagle.CheckRequest) -> eagle.CheckResponse:
        with _as_router_errors(InvalidRequestError):
            response: eagle.CheckResponse = await self._eagle.Check(request)
        return response

    async def tokenize(self, request: v3.Request) -> eagle.TokenizeResponse:
        with _as_router_errors(InvalidRequestError):
            response: eagle.TokenizeResponse = await self._eagle.Tokenize(request)
        return response

    async def reserve(self, prepared_ids: Collection[int]) -> set[int]:
        """Returns those of the prepared prompts that the next Prefill is sure to find."""
        request = eagle.PreparedIds(ids=prepared_ids)
        with _as_router_errors():
            return set((await self._eagle.Reserve(request, timeout=self._step_seconds)).ids)

    async def prefill(self, request: v3.PrefillRequest, options: eagle.BatchOptions) -> Stepped:
        return await self._step(self._v3.Prefill, request, options.SerializeToString())

    async def decode(self, running: v3.CachedBatch, burst_seconds: float) -> Stepped:
        options = eagle.BatchOptions(burst_seconds=burst_seconds).SerializeToString()
        return await self._step(self._v3.Decode, v3.DecodeRequest(batches=[running]), options)

    async def clear(self, batch_id: int | None = None) -> None:
        """Without an id, the shard also forgets its cached prefixes and images."""
        with _as_router_errors():
            await self._v3.ClearCache(v3.ClearCacheRequest(id=batch_id), timeout=self._step_seconds)

    async def keep(
        self, running: v3.CachedBatch, request_ids: Sequence[int]
    ) -> v3.CachedBatch | None:
        if not request_ids:
            await self.clear(running.id)
            return None
        request = v3.FilterBatchRequest(batch_id=running.id, request_ids=request_ids)
        with _as_router_errors():
            response: v3.FilterBatchResponse = await self._v3.FilterBatch(
                request, timeout=self._step_seconds
            )
        return response.batch

    async def _step(
        self, method: Any, request: v3.PrefillRequest | v3.DecodeRequest, options: bytes
    ) -> Stepped:
        with _as_router_errors():
            call = method(request, metadata=((OPTIONS_KEY, options),), timeout=self._step_seconds)
            response = await call
            trailer = (await call.trailing_metadata()).get(REPORTS_KEY)
        return Stepped(response, eagle.StepReports.FromString(trailer or b"").by_request)
