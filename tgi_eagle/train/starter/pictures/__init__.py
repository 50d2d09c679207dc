"""Draws pictures with Pillow and Matplotlib alone. None is longer than 512 pixels."""

from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from PIL import Image

from tgi_eagle.train.starter.pictures.charts import draw_chart
from tgi_eagle.train.starter.pictures.diagrams import draw_diagram
from tgi_eagle.train.starter.pictures.documents import draw_document
from tgi_eagle.train.starter.pictures.scenes import draw_scene
from tgi_eagle.train.starter.pictures.screenshots import draw_screenshot
from tgi_eagle.train.starter.templates import Filler, Table, read_table, shuffled_forever

DRAWERS: dict[str, Callable[[Table, Random], Image.Image]] = {
    "chart": draw_chart,
    "document": draw_document,
    "screenshot": draw_screenshot,
    "diagram": draw_diagram,
    "photo": draw_scene,
}
_MIX = {"photo": 10, "chart": 3, "document": 4, "screenshot": 2, "diagram": 1}


class Drawing(NamedTuple):
    kind: str  # names a file in `data/questions/`
    image: Image.Image
    caption: str = ""  # what it stands for, where a model may not see that


def drawings(seed: int, mix: dict[str, int] = _MIX) -> Iterator[Drawing]:
    """Endless. `mix` says how many of each kind come in a round."""
    rng = Random(f"pictures {seed}")
    specs = {kind: shuffled_forever(read_table(f"{kind}s")["pictures"], rng) for kind in mix}
    kinds = [kind for kind, count in mix.items() for _ in range(count)]
    for kind in shuffled_forever(kinds, rng):
        spec = Filler(rng).fill_table(next(specs[kind]))
        yield Drawing(kind, DRAWERS[kind](spec, rng), spec.get("caption", ""))
