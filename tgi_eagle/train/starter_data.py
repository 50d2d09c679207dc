"""Data for a user who brings no prompts: the starter rows, or questions about their pictures."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import read_file
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.dataset.image_source import ImageSource
from tgi_eagle.inputs.dataset.picture_folder import find_pictures
from tgi_eagle.inputs.dataset.row_reader import Source
from tgi_eagle.inputs.dataset.rows import Row, Skips, digest, read_rows
from tgi_eagle.train.settings import STARTER_ROWS
from tgi_eagle.train.starter import questions_about_any_picture, write_starter_rows
from tgi_eagle.train.store import Dataset

logger = logging.getLogger(__name__)

_MOST_TIMED_ROWS = 20_000  # a fast device would otherwise fill its disk with near repeats
# Rows are made in parts that double, since drawing them all would hold up the start.
_FIRST_PART, _LARGEST_PART = 70, 560
_PART_OF_TEXT = 5_000
_IDENTIFYING_ROWS = 14
_QUESTIONS_PER_ROUND = 6  # about each picture, which the tower then encodes once
_NAMED_FILES = 3


@dataclass(frozen=True)
class StarterDataset(Dataset):
    """Its rows are made as they are read. A smaller count gives the same first rows."""

    make_rows: Callable[[], Iterator[Row]]

    is_starter = True

    def __iter__(self) -> Iterator[Row]:
        return islice(self.make_rows(), self.rows)


def starter_rows(with_pictures: bool, rows: int | None, is_timed: bool, skips: Skips) -> Dataset:
    with TemporaryDirectory() as folder:
        # Of the text alone, since a drawing's bytes differ between versions of its libraries.
        sample = write_starter_rows(Path(folder), _IDENTIFYING_ROWS, with_pictures).read_text()
    rows = rows or _usual_rows(is_timed)
    make_rows = partial(_made_rows, with_pictures, rows)
    return StarterDataset(Path("starter"), None, rows, 0, digest(sample), skips, False, make_rows)


def picture_rows(folder: Path, rows: int | None, is_timed: bool, skips: Skips) -> Dataset:
    """Unless `rows` is given, every picture is asked about, and few are asked about more."""
    pictures, others = find_pictures(folder)
    sizes = {path: size for path in pictures if (size := _size(path, skips)) is not None}
    if not sizes:
        reasons = f" that can be read ({skips})" if skips.counts else ""
        raise SetupError(f"{folder} holds no pictures{reasons}; for chats, give the file as --data")
    if others and not skips.quiet:
        named = ", ".join(repr(path.name) for path in others[:_NAMED_FILES])
        logger.warning("Skipping what is not a picture, %d in all, such as %s", len(others), named)
    questions = questions_about_any_picture()
    most = len(sizes) * len(questions)
    if rows and rows > most:
        raise SetupError(f"--starter-rows can be at most {most}, for the pictures in {folder}")
    rows = rows or min(most, max(len(sizes) * _QUESTIONS_PER_ROUND, _usual_rows(is_timed)))
    listing = [(path.relative_to(folder).as_posix(), size) for path, size in sizes.items()]
    make_rows = partial(_asked_rows, list(sizes), questions)
    content = digest([listing, questions])
    return StarterDataset(folder, None, rows, 0, content, skips, False, make_rows)


def _usual_rows(is_timed: bool) -> int:
    return _MOST_TIMED_ROWS if is_timed else STARTER_ROWS


def _size(path: Path, skips: Skips) -> int | None:
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size
    except OSError as error:
        skips.note(str(path), "with a missing image", error.strerror)
        return None


def _made_rows(with_pictures: bool, rows: int) -> Iterator[Row]:
    made = seed = 0
    while made < rows:
        size = min(_FIRST_PART << seed, _LARGEST_PART) if with_pictures else _PART_OF_TEXT
        for messages in _part(min(size, rows - made), with_pictures, seed):
            made += 1
            yield Row(f"starter row {made}", messages)
        seed += 1


def _part(rows: int, with_pictures: bool, seed: int) -> list[list[Message[Source]]]:
    """With its pictures in memory, so that a killed run leaves no files behind."""
    read = cache(read_file)

    def loaded(part: str | Source) -> str | Source:
        if isinstance(part, ImageSource) and isinstance(part.content, Path):
            return ImageSource(read(part.content))
        return part

    with TemporaryDirectory() as folder:
        written = read_rows(write_starter_rows(Path(folder), rows, with_pictures, seed))
        return [
            [Message(m.role, list(map(loaded, m.parts))) for m in row.messages] for row in written
        ]


def _asked_rows(pictures: list[Path], questions: list[str]) -> Iterator[Row]:
    """Shuffled, so that a time limit leaves some of every subfolder."""
    pictures = Random(0).sample(pictures, len(pictures))
    for first in count(0, _QUESTIONS_PER_ROUND):
        for index, path in enumerate(pictures):
            order = Random(index).sample(questions, len(questions))
            for question in order[first : first + _QUESTIONS_PER_ROUND]:
                yield Row(str(path), [Message("user", [ImageSource(path), question])])
