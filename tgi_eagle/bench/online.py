"""An online contender: a shard behind a router, asked over HTTP."""

import asyncio
import base64
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from router_adapter.launcher import launch
from router_adapter.server import HttpServer, bind
from router_adapter.service import Service
from router_adapter.settings import Settings
from router_adapter.shard_client import ShardClient
from tgi_eagle.bench.results import BenchRequest, Result, Timed
from tgi_eagle.bench.settings import MAX_STREAMS
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.main import shard_program


@dataclass(frozen=True)
class OnlineContender:
    name: str
    shard: ShardClient
    http: httpx.AsyncClient

    async def measure(self, requests: Sequence[BenchRequest], result: Result, cached: bool) -> None:
        if cached:
            for request in requests:
                await self.ask(request._replace(max_new_tokens=1))
        else:
            await self.shard.clear()
        before = await self._totals()
        result.groups.append(await asyncio.gather(*map(self.ask, requests)))
        result.shard_totals += await self._totals() - before
        result.peak_memory_bytes = (await self.shard.status()).peak_memory_bytes

    async def ask(self, request: BenchRequest) -> Timed:
        body = {
            "messages": [
                {"role": m.role, "content": [*map(_part, m.parts)]} for m in request.messages
            ],
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        asked, times, chunks = time.monotonic(), [], []
        async with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            async for chunk in response.aiter_raw():  # read later, as this takes the server's cores
                times.append(time.monotonic())
                chunks.append(chunk)
        lines = [line.removeprefix(b"data: ") for line in b"".join(chunks).splitlines()]
        events = [json.loads(line) for line in lines if line.endswith(b"}")]
        if error := events[-1].get("error"):
            raise SetupError(f"{request.location}: {error['message']}")
        text = "".join(
            choice["delta"]["content"] for event in events for choice in event["choices"]
        )
        counts, tokens = events[-2]["speculation"], events[-1]["usage"]["completion_tokens"]
        return Timed(text, tokens, asked, times[0], times[-1], counts["steps"], counts["accepted"])

    async def _totals(self) -> Counter[str]:
        families = text_string_to_metric_families((await self.shard.metrics()).decode())
        totals: Any = {
            f.name.removeprefix("tgi_eagle_"): f.samples[0].value for f in families if f.samples
        }
        return Counter(totals)


@asynccontextmanager
async def start_online(name: str, options: ModelOptions) -> AsyncIterator[OnlineContender]:
    async with launch(shard_program(options)) as batcher:
        with bind("127.0.0.1", 0) as listener:
            listener.listen(MAX_STREAMS)
            server = HttpServer(Service(batcher, Settings(max_concurrent_requests=2 * MAX_STREAMS)))
            serving = asyncio.create_task(server.serve([listener]))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            limits = httpx.Limits(max_keepalive_connections=0)
            try:
                async with httpx.AsyncClient(
                    base_url=url, timeout=None, trust_env=False, limits=limits
                ) as http:
                    yield OnlineContender(name, batcher.shard, http)
            finally:
                server.should_exit = True
                await serving


def _part(part: str | bytes) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:;base64,{base64.b64encode(part).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
