"""Errors whose message is meant for the user, as one line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """A model, draft, file or option cannot be used."""


class RequestError(Exception):
    """One request cannot be served. The others are not affected."""


class TemplateError(RequestError):
    """The model's chat template rejects a request."""


class RankLostError(Exception):
    """The processes that hold a model between them can no longer work together."""


def one_line(error: BaseException) -> str:
    """The message of a library's exception, fit to be quoted in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def one_line_errors(*more_kinds: type[Exception]) -> Iterator[None]:
    """Ends the process with the message, and without a traceback."""
    kinds: tuple[type[Exception], ...] = (SetupError, RequestError, RankLostError, OSError)
    try:
        yield
    except kinds + more_kinds as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(1)
