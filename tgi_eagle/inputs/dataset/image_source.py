"""Where a row's picture is: in the row itself, or in a file."""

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
    """Paths are relative to `folder`. In a record of `datasets`, the bytes outrank the path."""
    match given:
        case bytes(content) | {"bytes": bytes(content)} if content:
            return ImageSource(content)
        case {"bytes": str(payload)} if payload:
            return _from_base64(payload)
        case str(url) | {"path": str(url)} | {"url": str(url)}:
            if url.startswith("data:"):
                return _from_base64(url.partition(";base64,")[2])
            return ImageSource(_find_file(url, folder))
    raise ValueError('an image must be a path, a data URI, or a record with "bytes" or "path"')


def _from_base64(payload: str) -> ImageSource:
    try:
        return ImageSource(base64.b64decode("".join(payload.split()), validate=True))
    except ValueError as error:
        raise ValueError("an image's data is not valid base64") from error


def _find_file(url: str, folder: Path) -> Path:
    name = url.removeprefix("file://localhost").removeprefix("file://")
    if "://" in name or len(name) > _LONGEST_PATH:
        raise ValueError(f"{url[:200]!r}: images must be files or data URIs")
    # Many who write file:// leave the path unescaped, and Windows writes backslashes.
    spellings = [name, unquote(name)] if name != url else [name, name.replace("\\", "/")]
    for spelling in spellings:
        if (folder / spelling).is_file():
            return folder / spelling
    raise FileNotFoundError(f"the image {folder / name} does not exist")
