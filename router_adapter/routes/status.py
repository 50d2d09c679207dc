"""The routes that describe the server."""

import time
from contextlib import suppress
from importlib.metadata import version

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from router_adapter.errors import GenerationError, NotFoundError, RouterError, UnhealthyError
from router_adapter.routes.bodies import Json
from router_adapter.routes.draft_info import draft_info
from router_adapter.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Status"])
    model, settings, started = service.model, service.settings, int(time.time())

    @router.get("/health", summary="200 while the shard answers, otherwise 503")
    @router.get("/ping", include_in_schema=False)
    @router.get("/", include_in_schema=False)
    async def health() -> Response:
        try:
            await service.batcher.shard.probe()
        except GenerationError as error:
            raise UnhealthyError(str(error)) from error
        return Response()

    @router.get("/info", summary="The model, the limits, the draft in use and its history")
    async def info() -> Json:
        return {
            "model_id": model.model_id,
            "model_sha": model.model_sha or None,
            "model_pipeline_tag": "image-text-to-text" if model.takes_images else "text-generation",
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": settings.max_best_of,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": service.limits.max_input_tokens,
            "max_total_tokens": service.limits.max_total_tokens,
            "validation_workers": settings.validation_workers,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "tgi-eagle",
            "version": version("tgi-eagle"),
            "sha": None,
            "docker_label": None,
            "precision": model.precision or None,
            "payload_limit": service.payload_limit,
            "takes_videos": model.takes_videos,
            **draft_info(await service.status()),
        }

    entry = {"object": "model", "created": started, "owned_by": "tgi-eagle"}
    entry["max_model_len"] = service.limits.max_total_tokens  # vLLM's
    entries = {name: {"id": name, **entry} for name in [*service.names, *model.adapters]}

    @router.get("/v1/models", summary="The model and its adapters, in OpenAI's form")
    async def models() -> Json:
        return {"object": "list", "data": list(entries.values())}

    @router.get("/v1/models/{model_id:path}", summary="One of those")
    async def one_model(model_id: str) -> Json:
        if model_id not in entries:
            raise NotFoundError(f"there is no such model; served: {', '.join(entries)}")
        return entries[model_id]

    @router.get("/metrics", summary="The router's and the shard's Prometheus metrics")
    async def metrics() -> Response:
        exposition = generate_latest(service.metrics.registry)
        with suppress(RouterError):  # the router's are wanted most while the shard is down
            exposition += await service.batcher.shard.metrics()
        return Response(exposition, media_type="text/plain; version=0.0.4")

    return router
