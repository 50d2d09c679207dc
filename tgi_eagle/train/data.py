"""Reads chats as people have them: OpenAI's `messages` or ShareGPT's `conversations`."""

import base64
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from tgi_eagle.core.chat import Message
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import read_file
from tgi_eagle.train.records import read_records

logger = logging.getLogger(__name__)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
}
_IMAGE_MARK = "<image>"
_LOGGED_SKIPS = 20  # for each reason


@dataclass(frozen=True)
class ImageSource:
    content: Path | bytes

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else read_file(self.content)


Part = str | ImageSource


@dataclass(frozen=True)
class Row:
    location: str  # file and line
    messages: list[Message[ImageSource]]

    @property
    def question(self) -> list[Message[ImageSource]]:
        """The messages up to the last user turn."""
        last = max(i for i, message in enumerate(self.messages) if message.role == "user")
        return self.messages[: last + 1]

    @property
    def has_answer(self) -> bool:
        return self.messages[-1].role == "assistant"

    @property
    def lacks_its_image(self) -> bool:
        parts = [
            part for message in self.messages if message.role == "user" for part in message.parts
        ]
        texts = [part for part in parts if isinstance(part, str)]
        return len(texts) == len(parts) and any(_IMAGE_MARK in text for text in texts)

    def read_question(self) -> list[Message[bytes]]:
        return [
            Message(m.role, [part if isinstance(part, str) else part.read() for part in m.parts])
            for m in self.question
        ]

    def digests(self) -> tuple[str, str]:
        """Hashes of the whole row, and of its subject: its pictures, or else its question."""
        parts = [part for message in self.messages for part in message.parts]
        pictures = [hashlib.sha256(p.read()).hexdigest() for p in parts if not isinstance(p, str)]
        text = [
            [m.role, [p if isinstance(p, str) else None for p in m.parts]] for m in self.messages
        ]
        return digest([text, pictures]), digest(pictures or text[: len(self.question)])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class Skips:
    """Rows that cannot be used. Each is reported with its line, and all are counted by reason."""

    strict: bool = False  # the first one stops the run
    quiet: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def note(self, location: str, reason: str, detail: object) -> None:
        if self.strict:
            raise SetupError(f"{location}: {detail}")
        self.counts[reason] += 1
        if self.counts[reason] <= _LOGGED_SKIPS and not self.quiet:
            logger.warning("Skipping %s: %s", location, detail)

    def __str__(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.counts.most_common())


def stream_rows(path: Path, skips: Skips, image_dir: Path | None = None) -> Iterator[Row]:
    """Image paths are relative to `image_dir`, or else to the file."""
    for line, record in read_records(path):
        location = f"{path}:{line}"
        try:
            row = Row(location, _RowReader(record, image_dir or path.parent).messages())
        except OSError as error:
            skips.note(location, "with a missing image", error)
        except ValueError as error:
            skips.note(location, "malformed", error)
        else:
            yield row


def read_rows(path: Path, limit: int | None = None) -> list[Row]:
    """The first rows of a file. A bad one is an error."""
    if not (rows := list(islice(stream_rows(path, Skips(strict=True)), limit))):
        raise SetupError(f"{path}: the file has no rows")
    return rows


class _RowReader:
    def __init__(self, record: Any, folder: Path) -> None:
        if isinstance(record, ValueError):
            raise record
        turns = isinstance(record, dict) and (record.get("messages") or record.get("conversations"))
        if not isinstance(turns, list):
            raise ValueError('expected an object with a "messages" or "conversations" list')
        system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
        self._turns = [*system, *turns]
        self._folder = folder
        listed = record.get("images") or record.get("image") or []
        # Listed beside the turns, to be placed at the marks in them.
        self._unplaced = [*map(self._image, listed if isinstance(listed, list) else [listed])]
        self._has_listed = bool(self._unplaced)

    def messages(self) -> list[Message[ImageSource]]:
        messages = [self._message(turn) for turn in self._turns]
        if messages[-1].role == "assistant" and not any(messages[-1].parts):
            messages.pop()  # an answer that was left blank
        if not (first := next((m for m in messages if m.role == "user"), None)):
            raise ValueError("no message has the role user")
        first.parts[:0] = self._unplaced
        return messages

    def _message(self, turn: Any) -> Message[ImageSource]:
        match turn:
            case {"tool_calls": [_, *_]}:
                raise ValueError("tool calls are not supported")
            case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
                if role in _ROLES and (content is not None or _ROLES[role] == "assistant"):
                    given = content if isinstance(content, list) else [content or ""]
                    return Message(_ROLES[role], [p for part in given for p in self._parts(part)])
        raise ValueError(
            'a message needs "role" and "content", or "from" and "value", '
            f"with one of the roles {', '.join(_ROLES)}"
        )

    def _parts(self, part: Any) -> list[Part]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                return self._text(text)
            case {"type": "image_url", "image_url": {"url": url} | url}:
                return [self._image(url)]
            case {"type": "image"}:
                url = part.get("image") or part.get("path") or part.get("url")
                return [self._image(url) if url else self._next_listed()]
        raise ValueError('a content part must be a "text", an "image_url" or an "image"')

    def _text(self, text: str) -> list[Part]:
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError("the text is not UTF-8, or has a lone surrogate") from error
        if not self._has_listed or _IMAGE_MARK not in text:
            return [text]
        first, *rest = text.split(_IMAGE_MARK)
        parts: list[Part] = [first]
        for piece in rest:
            parts += [self._next_listed(), piece.removeprefix("\n")]
        return [part for part in parts if part]

    def _next_listed(self) -> ImageSource:
        if not self._unplaced:
            raise ValueError("it has more places for images than images")
        return self._unplaced.pop(0)

    def _image(self, url: Any) -> ImageSource:
        if not isinstance(url, str):
            raise ValueError("an image must be a path or a data URI")
        if url.startswith("data:"):
            payload = "".join(url.partition(";base64,")[2].split())
            try:
                return ImageSource(base64.b64decode(payload, validate=True))
            except ValueError as error:
                raise ValueError("an image's data URI is not valid base64") from error
        if "://" in url:
            raise ValueError(f"{url[:200]!r}: images must be files or data URIs")
        if not (self._folder / url).is_file():
            raise FileNotFoundError(f"the image {self._folder / url} does not exist")
        return ImageSource(self._folder / url)
