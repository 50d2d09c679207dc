"""Draws flowcharts, cycles, trees, timelines, Venn diagrams and maps."""

import math
from itertools import pairwise
from random import Random

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from tgi_eagle.train.starter.pictures.canvas import ACCENTS, BOLD, SANS, Canvas, font
from tgi_eagle.train.starter.pictures.surfaces import noise
from tgi_eagle.train.starter.templates import Table

Point = tuple[float, float]

_WIDTH, _HEIGHT = 512, 400
_LAND_HEIGHTS = (-0.7, -0.55, 0.7)
_LAND_COLOURS = ((158, 202, 230), (238, 226, 190), (200, 224, 176), (150, 192, 140))


def draw_diagram(spec: Table, rng: Random) -> Image.Image:
    page = Canvas(_WIDTH, _HEIGHT, rng.choice(("white", "#f6f7f9", "#fdfaf1")))
    page.y = 14
    page.write(spec["title"], BOLD, 20, centred=True)
    LAYOUTS[spec["layout"]](page, spec["labels"].split(", "), rng)
    return page.image


def _label(page: Canvas, centre: Point, text: str) -> None:
    page.draw.text(centre, text, page.ink, font(SANS, 15), "mm")


def _node(page: Canvas, centre: Point, text: str, colour: str) -> None:
    (x, y), half = centre, font(SANS, 15).getlength(text) / 2 + 10
    page.draw.rounded_rectangle((x - half, y - 17, x + half, y + 17), 8, colour)
    page.draw.text(centre, text, "white", font(SANS, 15), "mm")


def _arrow(page: Canvas, start: Point, end: Point) -> None:
    """Its head is half way along, where no node hides it."""
    page.draw.line((start, end), page.ink, 2)
    middle = ((start[0] + end[0]) / 2, (start[1] + end[1]) / 2, 8)
    angle = math.degrees(math.atan2(end[0] - start[0], end[1] - start[1]))
    page.draw.regular_polygon(middle, 3, (angle + 180) % 360, page.ink)


def _ring(count: int, across: int, down: int) -> list[Point]:
    angles = (2 * math.pi * index / count for index in range(count))
    return [(256 + across * math.sin(angle), 225 - down * math.cos(angle)) for angle in angles]


def _graph(
    page: Canvas,
    nodes: dict[Point, str],
    edges: list[tuple[Point, Point]],
    rng: Random,
) -> None:
    for start, end in edges:
        _arrow(page, start, end)
    colours = rng.sample(ACCENTS, rng.choice((1, 3)))
    for index, (centre, text) in enumerate(nodes.items()):
        _node(page, centre, text, colours[index % len(colours)])


def _flow(page: Canvas, labels: list[str], rng: Random) -> None:
    points = [(256.0, 80 + 285 * index / (len(labels) - 1)) for index in range(len(labels))]
    _graph(page, dict(zip(points, labels, strict=True)), list(pairwise(points)), rng)


def _cycle(page: Canvas, labels: list[str], rng: Random) -> None:
    points = _ring(len(labels), 170, 135)
    edges = list(pairwise([*points, points[0]]))
    _graph(page, dict(zip(points, labels, strict=True)), edges, rng)


def _hub(page: Canvas, labels: list[str], rng: Random) -> None:
    centre, around = (256.0, 225.0), _ring(len(labels) - 1, 185, 140)
    nodes = dict(zip([centre, *around], labels, strict=True))
    _graph(page, nodes, [(centre, point) for point in around], rng)


def _tree(page: Canvas, labels: list[str], rng: Random) -> None:
    """A root, its two children, and two children of each."""
    points: list[Point] = [(256, 90), (134, 205), (378, 205)]
    points += [(70, 320), (194, 320), (318, 320), (442, 320)]
    edges = [(points[(index - 1) // 2], points[index]) for index in range(1, len(points))]
    _graph(page, dict(zip(points, labels, strict=True)), edges, rng)


def _timeline(page: Canvas, labels: list[str], rng: Random) -> None:
    year, colour = rng.randint(1950, 2005), rng.choice(ACCENTS)
    page.draw.line((20, 220, 492, 220), page.ink, 3)
    for index, text in enumerate(labels):
        x, side = 80 + 352 * index / (len(labels) - 1), 1 if index % 2 else -1
        year += rng.randint(1, 5)
        page.draw.line((x, 220, x, 220 + 80 * side), colour, 2)
        page.draw.circle((x, 220), 7, colour)
        _label(page, (x, 220 - 22 * side), str(year))
        _node(page, (x, 220 + 80 * side), text, colour)


def _venn(page: Canvas, labels: list[str], rng: Random) -> None:
    for centre, colour in zip(_ring(len(labels), 70, 60), rng.sample(ACCENTS, 3), strict=False):
        disc = Image.new("RGBA", page.image.size)
        ImageDraw.Draw(disc).circle(centre, 105, (*ImageColor.getrgb(colour), 80), colour, 2)
        page.image.paste(disc, mask=disc)
    for centre, text in zip(_ring(len(labels), 125, 115), labels, strict=True):
        _label(page, centre, text)


def _map(page: Canvas, labels: list[str], rng: Random) -> None:
    heights = noise((_WIDTH, 350), np.random.default_rng(rng.getrandbits(64)), 170, 170, octaves=5)
    land = np.array(_LAND_COLOURS, np.uint8)[np.digitize(heights, _LAND_HEIGHTS)]
    page.image.paste(Image.fromarray(land), (0, 50))
    around = _ring(len(labels), 160, 110)
    towns = [(x + rng.randint(-30, 30), y + rng.randint(-30, 30)) for x, y in around]
    page.draw.line(towns, rng.choice(("#d9822b", "#777777", "white")), 4)
    for (x, y), name in zip(towns, labels, strict=True):
        page.draw.circle((x, y), 6, "#b3372f", "white")
        _label(page, (x, y - 17), name)
    page.draw.regular_polygon((484, 96, 12), 3, fill=page.ink)
    _label(page, (484, 72), "N")


LAYOUTS = {
    "flow": _flow,
    "cycle": _cycle,
    "hub": _hub,
    "tree": _tree,
    "timeline": _timeline,
    "venn": _venn,
    "map": _map,
}
