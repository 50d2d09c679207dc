"""Reads the rows of a data file as chats, and reports those that cannot be used."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.image_source import ImageSource, find_image
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.turns import UnreadMediumError, find_turns, refuse_unread_part

logger = logging.getLogger(__name__)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
}
_IMAGE_MARK = "<image>"
_LOGGED_SKIPS = 20  # for each reason

RowPart = str | ImageSource


@dataclass(frozen=True)
class Row:
    location: str  # file and line, or row of a Parquet file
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
        except UnreadMediumError as error:
            skips.note(location, f"with {error.medium}", error)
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
        self._turns = find_turns(record)
        self._folder = folder
        listed = record.get("images") or record.get("image") or []
        # Listed beside the turns, to be placed at the marks in them.
        images = listed if isinstance(listed, list) else [listed]
        self._unplaced = [find_image(image, folder) for image in images if image is not None]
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
            case {"role": str(name), "content": content} | {"from": str(name), "value": content}:
                if not (role := _ROLES.get(name.strip().lower())):
                    raise ValueError(f"the role {name[:50]!r} is not one of {', '.join(_ROLES)}")
                if content is not None or role == "assistant":
                    given = content if isinstance(content, list) else [content or ""]
                    return Message(role, [p for part in given for p in self._parts(part)])
        raise ValueError('a message needs "role" and "content", or "from" and "value"')

    def _parts(self, part: Any) -> list[RowPart]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                return self._text(text)
            case {"type": "image_url", "image_url": image}:
                return [find_image(image, self._folder)]
            case {"type": "image"}:
                image = part.get("image") or part.get("path") or part.get("url")
                return [find_image(image, self._folder) if image else self._next_listed()]
            case {"type": "text" | "image_url" as kind}:
                raise ValueError(f'a content part of the type {kind} needs a "{kind}"')
            case {"type": str(kind)}:
                refuse_unread_part(kind)
        raise ValueError('a content part must be a "text", an "image_url" or an "image"')

    def _text(self, text: str) -> list[RowPart]:
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError("the text is not UTF-8, or has a lone surrogate") from error
        if not self._has_listed or _IMAGE_MARK not in text:
            return [text]
        first, *rest = text.split(_IMAGE_MARK)
        parts: list[RowPart] = [first]
        for piece in rest:
            parts += [self._next_listed(), piece.removeprefix("\n")]
        return [part for part in parts if part]

    def _next_listed(self) -> ImageSource:
        if not self._unplaced:
            raise ValueError("it has more places for images than images")
        return self._unplaced.pop(0)
