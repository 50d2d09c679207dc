"""Reads requests from a JSONL file of OpenAI-style `messages` rows."""

import base64
import codecs
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_eagle.core.chat import Message
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import read_file

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class ImageSource:
    content: Path | bytes

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else read_file(self.content)


@dataclass(frozen=True)
class Row:
    location: str  # file and line
    messages: list[Message[ImageSource]]  # up to the last user turn; the target gives the answer

    @property
    def images(self) -> list[ImageSource]:
        return [p for message in self.messages for p in message.parts if not isinstance(p, str)]

    def digests(self) -> tuple[str, str]:
        """Hashes of the whole request, and of its subject: its pictures, or else its text."""
        pictures = [hashlib.sha256(image.read()).hexdigest() for image in self.images]
        text = [
            [m.role, [p if isinstance(p, str) else None for p in m.parts]] for m in self.messages
        ]
        return _digest([text, pictures]), _digest(pictures or text)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def read_rows(path: Path) -> list[Row]:
    """Image paths are relative to the file. The first bad row is reported with its line."""
    rows = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}:{number}"
        try:
            rows.append(Row(location, _messages(json.loads(line), path.parent)))
        except json.JSONDecodeError as error:
            raise SetupError(
                f"{location}: expected one JSON object a line ({error.msg}, column {error.colno})"
            ) from error
        except (ValueError, OSError, RecursionError) as error:
            raise SetupError(f"{location}: {error}") from error
    if not rows:
        raise SetupError(f"{path}: the file has no rows")
    return rows


def _read_text(path: Path) -> str:
    content = read_file(path)
    try:
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: the text is not UTF-8; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _messages(row: Any, folder: Path) -> list[Message[ImageSource]]:
    if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
        raise ValueError('expected an object with a "messages" list')
    messages = [_message(message, folder) for message in row["messages"]]
    while messages and messages[-1].role != "user":
        messages.pop()
    if not messages:
        raise ValueError("no message has the role user")
    return messages


def _message(message: Any, folder: Path) -> Message[ImageSource]:
    match message:
        case {"role": str(role), "content": str(text)} if role in _ROLES:
            return Message(_ROLES[role], [_text(text)])
        case {"role": str(role), "content": [_, *_] as parts} if role in _ROLES:
            return Message(_ROLES[role], [_part(part, folder) for part in parts])
    raise ValueError(f'a message needs a "role" ({", ".join(_ROLES)}) and "content"')


def _part(part: Any, folder: Path) -> str | ImageSource:
    match part:
        case {"type": "text", "text": str(text)}:
            return _text(text)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _image(url, folder)
    raise ValueError('a content part must be a "text" or an "image_url"')


def _text(text: str) -> str:
    text.encode()  # JSON can spell a lone surrogate, which no tokenizer takes
    return text


def _image(url: str, folder: Path) -> ImageSource:
    if url.startswith("data:"):
        payload = "".join(url.partition(";base64,")[2].split())
        try:
            return ImageSource(base64.b64decode(payload, validate=True))
        except ValueError as error:
            raise ValueError("an image's data URI is not valid base64") from error
    if "://" in url:
        raise ValueError(f"{url}: images must be files or data URIs")
    if not (folder / url).is_file():
        raise ValueError(f"the image {folder / url} does not exist")
    return ImageSource(folder / url)
