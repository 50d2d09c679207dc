"""Bounds what all requests together hold in the router: their number, memory and disk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from router_adapter.errors import OverloadedError

MAX_SPOOLED_BYTES = 1 << 30
_SMALL_BYTES = 256 << 10  # the last eighth of a budget is kept for amounts up to this


class Budget:
    """An amount that requests take from, each until its `claims` are closed."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.limit = limit
        self.refusal = refusal
        self._taken = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    def check(self, amount: int) -> None:
        if self._taken + amount > self.limit:
            raise OverloadedError(self.refusal)

    def take(self, amount: int, claims: ExitStack) -> None:
        self.check(amount)
        self._taken += amount
        claims.callback(self._give_back, amount)

    def has_room(self, amount: int) -> bool:
        """It must leave as much as it takes, so that small requests can pass large ones."""
        left = amount if amount <= _SMALL_BYTES else max(amount, self.limit // 8)
        return self._taken == 0 or self._taken + amount + left <= self.limit

    @asynccontextmanager
    async def room_for(self, amount: int) -> AsyncIterator[None]:
        """Waits for room. Blocks run one at a time, as each may need more than it asked for."""
        while True:
            async with self._turn:
                if self.has_room(amount):
                    yield
                    return
            await self._freed.wait()

    def _give_back(self, amount: int) -> None:
        self._taken -= amount
        self._freed.set()
        self._freed.clear()


class Admission:
    def __init__(self, requests: int, memory: int) -> None:
        self.requests = Budget(
            requests, f"the limit of {requests} requests is reached (--max-concurrent-requests)"
        )
        self.memory = Budget(
            memory, f"the limit of {memory:,} bytes in flight is reached (--max-bytes-in-flight)"
        )
        disk = max(MAX_SPOOLED_BYTES, memory)
        self.disk = Budget(disk, f"the limit of {disk:,} bytes of waiting bodies is reached")
