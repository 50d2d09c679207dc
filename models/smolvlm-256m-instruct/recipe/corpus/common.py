"""Types and data-file readers shared by the whole recipe."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

DATA_FOLDER = Path(__file__).resolve().parent.parent / "data"
LONGEST_EDGE = 512

Table = dict[str, Any]


class RecipeError(Exception):
    """A failure the user can act on, printed as one line."""


@dataclass(frozen=True)
class Picture:
    path: str  # Relative to the JSONL file that refers to it.
    kind: str
    image: Image.Image


@dataclass(frozen=True)
class Part:
    """One round through all the pictures."""

    name: str
    seed: int
    is_cropped: bool
    questions_per_picture: int
    long_answer_share: float


def read_toml(name: str) -> Table:
    return tomllib.loads((DATA_FOLDER / name).read_text(encoding="utf-8"))


def read_lines(name: str) -> list[str]:
    lines = (DATA_FOLDER / name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line.strip()]


def to_small_rgb(image: Image.Image) -> Image.Image:
    """Shrink to the corpus size and put anything transparent on white."""
    image.draft("RGB", (LONGEST_EDGE, LONGEST_EDGE))  # Decodes large JPEGs much faster.
    small = image.convert("RGBA")
    small.thumbnail((LONGEST_EDGE, LONGEST_EDGE), Image.Resampling.LANCZOS)
    flattened = Image.new("RGB", small.size, "white")
    flattened.paste(small, mask=small)
    return flattened
