"""Lets slow preparation notice that its caller has gone, since a thread cannot be killed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tgi_eagle.core.errors import RequestError

_is_wanted: ContextVar[Callable[[], bool]] = ContextVar("is_wanted", default=lambda: True)


class RequestCancelledError(RequestError):
    """Nobody waits for the result any more."""


@contextmanager
def cancellable(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Within it, this thread's `raise_if_cancelled` asks `is_wanted`."""
    token = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def raise_if_cancelled() -> None:
    if not _is_wanted.get()():
        raise RequestCancelledError("the request was cancelled")
