"""Types and data-file readers shared by the whole recipe."""

import tomllib
from pathlib import Path

from PIL import Image

from tgi_eagle.train.starter.templates import Table

DATA_FOLDER = Path(__file__).resolve().parent.parent / "data"
LONGEST_EDGE = 512


class RecipeError(Exception):
    """A failure the user can act on, printed as one line."""


def read_toml(name: str) -> Table:
    return tomllib.loads((DATA_FOLDER / name).read_text(encoding="utf-8"))


def to_small_rgb(image: Image.Image) -> Image.Image:
    """Shrink to the corpus size and put anything transparent on white."""
    image.draft("RGB", (LONGEST_EDGE, LONGEST_EDGE))  # Decodes large JPEGs much faster.
    small = image.convert("RGBA")
    small.thumbnail((LONGEST_EDGE, LONGEST_EDGE), Image.Resampling.LANCZOS)
    flattened = Image.new("RGB", small.size, "white")
    flattened.paste(small, mask=small)
    return flattened
