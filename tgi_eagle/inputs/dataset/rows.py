"""Reads the rows of a data file as chats, and reports those that cannot be used."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from itertools import islice
from pathlib import Path

from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.row_reader import IMAGE_MARK, RowReader, Source
from tgi_eagle.inputs.dataset.turns import AudioError
from tgi_eagle.inputs.dataset.video_source import MissingVideoError, VideoSource
from tgi_eagle.inputs.video import Video, content_hash

logger = logging.getLogger(__name__)

_LOGGED_SKIPS = 20  # for each reason


@dataclass(frozen=True)
class Row:
    location: str  # file and line, or row of a Parquet file
    messages: list[Message[Source]]

    @property
    def question(self) -> list[Message[Source]]:
        """The messages up to the last user turn."""
        last = max(i for i, message in enumerate(self.messages) if message.role == "user")
        return self.messages[: last + 1]

    @property
    def has_answer(self) -> bool:
        return self.messages[-1].role == "assistant"

    @property
    def has_video(self) -> bool:
        return any(isinstance(part, VideoSource) for m in self.messages for part in m.parts)

    @property
    def lacks_its_image(self) -> bool:
        parts = [
            part for message in self.messages if message.role == "user" for part in message.parts
        ]
        texts = [part for part in parts if isinstance(part, str)]
        return len(texts) == len(parts) and any(IMAGE_MARK in text for text in texts)

    def read_question(self) -> list[Message[bytes | Video]]:
        return [
            Message(m.role, [part if isinstance(part, str) else part.read() for part in m.parts])
            for m in self.question
        ]

    def digests(self) -> tuple[str, str]:
        """Hashes of the row, and of its subject: its pictures and videos, or else its question."""
        parts = [part for message in self.messages for part in message.parts]
        pictures = [content_hash(part.read()) for part in parts if not isinstance(part, str)]
        text = [[m.role, list(map(_without_content, m.parts))] for m in self.messages]
        return digest([text, pictures]), digest(pictures or text[: len(self.question)])


def _without_content(part: str | Source) -> object:
    if isinstance(part, VideoSource):
        return astuple(part.sampling)
    return part if isinstance(part, str) else None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class Skips:
    """Rows that cannot be used. Each is reported with its line, and all are counted by reason."""

    strict: bool = False  # the first one stops the run
    quiet: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    _logged: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def note(self, location: str, reason: str, detail: object) -> None:
        if self.strict:
            raise SetupError(f"{location}: {detail}")
        self.counts[reason] += 1
        logged = self._logged[reason]  # several rows may be about one file
        if len(logged) < _LOGGED_SKIPS and location not in logged and not self.quiet:
            logged.add(location)
            logger.warning("Skipping %s: %s", location, detail)

    def __str__(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.counts.most_common())


def stream_rows(path: Path, skips: Skips, image_dir: Path | None = None) -> Iterator[Row]:
    """The paths of pictures and videos are relative to `image_dir`, or else to the file."""
    for line, record in read_records(path):
        location = f"{path}:{line}"
        try:
            row = Row(location, RowReader(record, image_dir or path.parent).messages())
        except MissingVideoError as error:
            skips.note(location, "with a missing video", error)
        except OSError as error:
            skips.note(location, "with a missing image", error)
        except AudioError as error:
            skips.note(location, "with audio", error)
        except ValueError as error:
            skips.note(location, "malformed", error)
        else:
            yield row


def read_rows(path: Path, limit: int | None = None) -> list[Row]:
    """The first rows of a file. A bad one is an error."""
    if not (rows := list(islice(stream_rows(path, Skips(strict=True)), limit))):
        raise SetupError(f"{path}: the file has no rows")
    return rows
