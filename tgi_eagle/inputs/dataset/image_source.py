"""Where a row's picture or clip is: in the row itself, or in a file."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tgi_eagle.core.files import read_file

_LONGEST_PATH = 4096


@dataclass(frozen=True)
class ImageSource:
    content: Path | bytes

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else read_file(self.content)


def find_image(given: Any, folder: Path) -> ImageSource:
    return find_file(given, folder, "image")


def find_file(given: Any, folder: Path, medium: str) -> ImageSource:
    """Paths are relative to `folder`. In a record of `datasets`, the bytes outrank the path."""
    one = f"an {medium}" if medium == "image" else f"a {medium}"
    match given:
        case bytes(content) | {"bytes": bytes(content)} if content:
            return ImageSource(content)
        case {"bytes": str(payload)} if payload:
            return _from_base64(payload, one)
        case str(url) | {"path": str(url)} | {"url": str(url)}:
            if url.startswith("data:"):
                return _from_base64(url.partition(";base64,")[2], one)
            return ImageSource(_find_path(url, folder, medium))
    raise ValueError(f'{one} must be a path, a data URI, or a record with "bytes" or "path"')


def _from_base64(payload: str, one: str) -> ImageSource:
    try:
        return ImageSource(base64.b64decode("".join(payload.split()), validate=True))
    except ValueError as error:
        raise ValueError(f"{one}'s data is not valid base64") from error


def _find_path(url: str, folder: Path, medium: str) -> Path:
    name = url.removeprefix("file://localhost").removeprefix("file://")
    if "://" in name or len(name) > _LONGEST_PATH:
        raise ValueError(f"{url[:200]!r}: {medium}s must be files or data URIs")
    # Many who write file:// leave the path unescaped, and Windows writes backslashes.
    spellings = [name, unquote(name)] if name != url else [name, name.replace("\\", "/")]
    for spelling in spellings:
        if (folder / spelling).is_file():
            return folder / spelling
    raise FileNotFoundError(f"the {medium} {folder / name} does not exist")
