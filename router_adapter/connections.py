"""HTTP connections that do not stay open for a client that neither asks nor reads."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEADER_SECONDS = 30


class Connection(H11Protocol):
    """uvicorn times only the silence after a reply, and the first byte ends that."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(MAX_HEADER_SECONDS, self._close_if_idle, unsent)

    def _close_if_idle(self, unsent_before: int) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            return
        if self.transport.get_write_buffer_size() < unsent_before:  # it is still reading a reply
            self._await_headers()
        else:
            self.transport.abort()
