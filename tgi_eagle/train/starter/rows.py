"""Writes the starter data as a file of chats, with its pictures beside it."""

import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

from tgi_eagle.core.files import make_writable_folder, write_atomically
from tgi_eagle.train.starter.questions import choose_questions
from tgi_eagle.train.starter.templates import Table
from tgi_eagle.train.starter.text_prompts import text_rows

# Encoding a picture costs as much as a few hundred answer tokens.
_QUESTIONS_PER_PICTURE = 6
_TEXT_ROWS_PER_PICTURE = 1


def write_starter_rows(folder: Path, count: int, with_pictures: bool, seed: int = 0) -> Path:
    """Returns a JSONL file of `count` rows. A smaller count gives the same first rows."""
    make_writable_folder(folder)
    rows = _rows_with_pictures(folder, seed) if with_pictures else text_rows(seed)
    lines = "".join(json.dumps(row) + "\n" for row in islice(rows, count))
    path = folder / "starter.jsonl"
    write_atomically(path, lines.encode())
    return path


def _rows_with_pictures(folder: Path, seed: int) -> Iterator[Table]:
    from tgi_eagle.train.starter.pictures import drawings  # Matplotlib is slow to import

    rng, texts = Random(f"questions {seed}"), text_rows(seed)
    for number, (kind, image, caption) in enumerate(drawings(seed)):
        name, content = f"{number:05}-{kind}.jpg", io.BytesIO()
        image.save(content, "JPEG", quality=90)
        write_atomically(folder / name, content.getvalue())
        for question in choose_questions(kind, _QUESTIONS_PER_PICTURE, rng, caption):
            yield {"image": name, "prompt": question}
        yield from islice(texts, _TEXT_ROWS_PER_PICTURE)
