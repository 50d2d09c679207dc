"""The router's end of generate.v3 and eagle.v1."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc

from router_adapter.errors import GenerationError, InvalidRequestError, RouterError, UnhealthyError
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import eagle_pb2_grpc, generate_pb2_grpc
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import OPTIONS_KEY, REPORTS_KEY

_HEALTH_SECONDS = 10


class Stepped(NamedTuple):
    generations: Sequence[v3.Generation]
    reports: Mapping[int, eagle.Report]  # of the requests that finished
    batch: v3.CachedBatch | None


@contextmanager
def _as_router_errors(refusal: type[RouterError] = GenerationError) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise refusal(error.details()) from error
        raise GenerationError(f"the shard failed: {error.details()}") from error


class ShardClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._v3 = generate_pb2_grpc.TextGenerationServiceStub(channel)
        self._eagle = eagle_pb2_grpc.EagleServiceStub(channel)

    async def warm_up(self, max_total_tokens: int | None, max_prefill_tokens: int | None) -> None:
        request = v3.WarmupRequest(
            max_total_tokens=max_total_tokens, max_prefill_tokens=max_prefill_tokens or 0
        )
        with _as_router_errors(InvalidRequestError):
            await self._v3.Warmup(request, wait_for_ready=True, timeout=_HEALTH_SECONDS)

    async def health(self) -> None:
        try:
            await self._v3.Health(v3.HealthRequest(), timeout=_HEALTH_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UnhealthyError("the shard does not answer") from error

    async def status(self) -> eagle.StatusResponse:
        with _as_router_errors():
            status: eagle.StatusResponse = await self._eagle.Status(eagle.StatusRequest())
        return status

    async def check(self, request: eagle.CheckRequest) -> eagle.CheckResponse:
        with _as_router_errors(InvalidRequestError):
            response: eagle.CheckResponse = await self._eagle.Check(request)
        return response

    async def prefill(
        self, batch: v3.Batch, options: eagle.BatchOptions, running: v3.CachedBatch | None
    ) -> Stepped:
        request = v3.PrefillRequest(batch=batch, cached_batch=running)
        return await _step(self._v3.Prefill, request, options.SerializeToString())

    async def decode(self, running: v3.CachedBatch) -> Stepped:
        return await _step(self._v3.Decode, v3.DecodeRequest(batches=[running]), b"")

    async def clear(self, batch_id: int | None = None) -> None:
        with _as_router_errors():
            await self._v3.ClearCache(v3.ClearCacheRequest(id=batch_id))

    async def keep(self, running: v3.CachedBatch, request_ids: list[int]) -> v3.CachedBatch | None:
        if not request_ids:
            await self.clear(running.id)
            return None
        with _as_router_errors():
            request = v3.FilterBatchRequest(batch_id=running.id, request_ids=request_ids)
            response: v3.FilterBatchResponse = await self._v3.FilterBatch(request)
        return response.batch


async def _step(
    method: Any, request: v3.PrefillRequest | v3.DecodeRequest, options: bytes
) -> Stepped:
    with _as_router_errors():
        call = method(request, metadata=((OPTIONS_KEY, options),))
        response = await call
        reports = eagle.StepReports.FromString(
            (await call.trailing_metadata()).get(REPORTS_KEY) or b""
        )
    batch = response.batch if response.HasField("batch") else None
    return Stepped(response.generations, reports.by_request, batch)
