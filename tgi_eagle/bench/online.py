"""An online contender: a shard behind a router, asked over HTTP."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from router_adapter.launcher import launch
from router_adapter.server import HttpServer, bind
from router_adapter.service import Service
from router_adapter.settings import Settings
from router_adapter.shard_client import ShardClient
from tgi_eagle.bench.chat_client import ChatClient, http_client
from tgi_eagle.bench.results import BenchRequest, Result
from tgi_eagle.bench.settings import MAX_STREAMS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.main import shard_program


@dataclass(frozen=True)
class OnlineContender:
    name: str
    shard: ShardClient
    client: ChatClient

    async def measure(self, requests: Sequence[BenchRequest], result: Result, cached: bool) -> None:
        if cached:
            await self.client.fill_caches(requests)
        else:
            requests = await self.uncached(requests)
        before = await self.metrics()
        result.groups.append(await asyncio.gather(*map(self.client.ask, requests)))
        result.shard_totals += await self.metrics() - before
        result.peak_memory_bytes = (await self.shard.status()).peak_memory_bytes

    async def uncached(self, requests: Sequence[BenchRequest]) -> Sequence[BenchRequest]:
        await self.shard.clear()
        return requests

    async def metrics(self) -> Counter[str]:
        families = text_string_to_metric_families((await self.shard.metrics()).decode())
        totals: Any = {
            f.name.removeprefix("tgi_eagle_"): f.samples[0].value for f in families if f.samples
        }
        return Counter(totals)


@asynccontextmanager
async def start_online(name: str, options: ModelOptions) -> AsyncIterator[OnlineContender]:
    # The client reports a failed request itself, and --pause leaves its streams on purpose.
    logging.getLogger("router_adapter.ticket").setLevel(logging.ERROR)
    async with launch(shard_program(options)) as batcher:
        with bind("127.0.0.1", 0) as listener:
            listener.listen(MAX_STREAMS)
            server = HttpServer(Service(batcher, Settings(max_concurrent_requests=2 * MAX_STREAMS)))
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with http_client(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as http:
                    yield OnlineContender(name, batcher.shard, ChatClient(name, http))
            finally:
                server.should_exit = True
                await serving
