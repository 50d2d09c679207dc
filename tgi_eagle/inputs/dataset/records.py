"""Streams the values of a JSONL, JSON or Parquet file, each with its line or row number."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tgi_eagle.core.errors import SetupError

_CHUNK_CHARACTERS = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is a blank cell of pandas


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """A line of JSONL that is not JSON gives a ValueError in place of its value."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == _PARQUET_MAGIC:
            from tgi_eagle.inputs.dataset.parquet import read_parquet  # pyarrow is slow to import

            yield from enumerate(read_parquet(path), 1)
        else:
            yield from _read_json(path, gzip.open if magic.startswith(_GZIP_MAGIC) else open)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise SetupError(f"{path}: the gzip file is damaged or cut short: {error}") from error
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror or 'it must be a regular file'}") from error
    except UnicodeError as error:
        raise SetupError(f"{path}: the text is damaged; save it as UTF-8") from error


def _read_json(path: Path, opener: Callable[..., Any]) -> Iterator[tuple[int, Any]]:
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as text:
        start = text.read(_CHUNK_CHARACTERS)
        if "\0" in start and not re.match(r'\s*(\[\s*)?\{\s*"', start):
            raise SetupError(f"{path}: expected JSONL or JSON in UTF-8, gzipped or not, or Parquet")
        text.seek(0)
        if re.match(r"\s*(\[|\{\s*\n)", start):
            yield from _Document(path, text).values()
        else:
            yield from _lines(text)


def _lines(text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        # Files that were joined keep their byte order marks.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(f"expected one JSON object a line ({_problem(error)})")


def _problem(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or too long"


class _Document:
    """One array, or indented objects one after another. It holds one value at a time.

    `json` parses each value. ijson could stream them, but it gives no line numbers, and it ends at
    a NaN or a bad byte.
    """

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path = path
        self._text = text
        self._buffer = ""
        self._line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = self._take("[")
        while self._peek() and not (in_array and self._peek() == "]"):
            yield self._line, self._value()
            if in_array and not self._take(",") and self._peek() != "]":
                break
        if (in_array and not self._take("]")) or self._peek():
            raise SetupError(f"{self._path}:{self._line}: expected a comma, or the list's end")

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer)
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                line = self._line + getattr(error, "lineno", 1) - 1
                raise SetupError(f"{self._path}:{line}: not JSON ({_problem(error)})") from error
            self._skip(end)
            return value

    def _peek(self) -> str:
        """The next character that is not a space."""
        while True:
            self._skip(len(self._buffer) - len(self._buffer.lstrip()))
            if self._buffer or not self._read_more():
                return self._buffer[:1]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._skip(1)
        return found

    def _skip(self, count: int) -> None:
        self._line += self._buffer.count("\n", 0, count)
        self._buffer = self._buffer[count:]

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK_CHARACTERS, len(self._buffer)))
        self._buffer += more
        return bool(more)
