"""A batch job's input: the rows of a chat file, or the pictures in a folder."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.files import read_file
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.picture_folder import find_pictures
from tgi_eagle.inputs.dataset.records import read_records
from tgi_eagle.inputs.dataset.rows import Row, Skips, digest, stream_rows
from tgi_eagle.inputs.video import Video, content_hash

logger = logging.getLogger(__name__)

_ID_KEYS = ("id", "custom_id")
_NAMED_SKIPS = 5


@dataclass(frozen=True)
class Item:
    """One row or picture."""

    label: dict[str, Any]  # the fields that join its answer with it
    # Raises RequestError or SetupError for a bad one.
    read: Callable[[], list[Message[bytes | Video]]]
    lacks_its_image: bool = False

    def digest(self, messages: list[Message[bytes | Video]]) -> str:
        """A hash of its ids, text, pictures and videos."""
        ids = [self.label.get(key) for key in _ID_KEYS]
        chat = [[message.role, list(map(_hashable, message.parts))] for message in messages]
        return digest([ids, chat])


@dataclass(frozen=True)
class ChatFile:
    """It is read again for each pass, since its pictures may not fit in memory."""

    path: Path
    image_dir: Path | None

    def __iter__(self) -> Iterator[Item]:
        rows = zip(self._rows(), _read_ids(self.path), strict=True)
        for index, (row, (line, ids)) in enumerate(rows):
            label = {"index": index, "line": line, **ids}
            if isinstance(row, Row):
                yield Item(label, row.read_question, row.lacks_its_image)
            else:
                yield Item(label, partial(_refuse, row))

    def _rows(self) -> Iterator[Row | str]:
        """For a bad row, what is wrong with it."""
        bad_rows = _BadRows()
        for row in stream_rows(self.path, bad_rows, self.image_dir):
            yield from bad_rows.take()
            yield row
        yield from bad_rows.take()


class _BadRows(Skips):
    def __init__(self) -> None:
        super().__init__()
        self._details: list[str] = []

    def note(self, location: str, reason: str, detail: object) -> None:
        self._details.append(str(detail))

    def take(self) -> list[str]:
        details, self._details = self._details, []
        return details


def picture_items(folder: Path, prompt: str, out: Path) -> list[Item]:
    """Sorted by path, with those of subfolders, and without hidden ones."""
    pictures, rest = find_pictures(folder)
    others = [str(path.relative_to(folder)) for path in rest if path.name != out.name]
    if others:
        named = ", ".join(map(repr, others[:_NAMED_SKIPS]))
        if len(others) > _NAMED_SKIPS:
            named += ", ..."
        logger.warning("Skipping what is not a picture, %d in all: %s", len(others), named)
    return [
        Item(
            label={"index": index, "path": path.relative_to(folder).as_posix()},
            read=partial(_ask_about, path, prompt),
        )
        for index, path in enumerate(pictures)
    ]


def _ask_about(path: Path, prompt: str) -> list[Message[bytes | Video]]:
    return [Message("user", [read_file(path), prompt])]


def _read_ids(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's line number, and its ids."""
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    records = enumerate(_parquet_ids(path), 1) if is_parquet else read_records(path)
    for line, record in records:
        fields = record if isinstance(record, dict) else {}
        ids = {key: fields[key] for key in _ID_KEYS if key in fields}
        # Parquet has types that JSON lacks, such as UUIDs, and pandas writes NaN for a blank.
        yield line, json.loads(json.dumps(ids, default=str), parse_constant=lambda _: None)


def _parquet_ids(path: Path) -> list[dict[str, Any]]:
    """`read_records` leaves out the columns that are no part of a chat."""
    from pyarrow.parquet import ParquetFile  # slow to import

    with ParquetFile(path) as file:
        columns = [key for key in _ID_KEYS if key in file.schema_arrow.names]
        return list(file.read(columns).to_pylist()) if columns else [{}] * file.metadata.num_rows


def _refuse(detail: str) -> NoReturn:
    raise RequestError(detail)


def _hashable(part: str | bytes | Video) -> object:
    if isinstance(part, Video):
        return {"video": content_hash(part), "sampling": astuple(part.sampling)}
    return part if isinstance(part, str) else {"image": content_hash(part)}
