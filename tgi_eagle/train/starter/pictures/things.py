"""Draws the people, animals and objects of `things.toml` as shaded cut-outs."""

from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from tgi_eagle.train.starter.pictures.surfaces import paint
from tgi_eagle.train.starter.templates import read_table

_BOX = 100  # the side of the square in which a thing's shapes are given


def draw_thing(name: str, colour: str, side: int, rng: Generator) -> Image.Image:
    """A square with a clear background. The thing stands on its lower edge."""
    thing = Image.new("RGBA", (side, side))
    for part in read_table("things")[name]:
        look, shapes = part.split(": ")
        material, *colours = look.replace("*", colour).split()
        mask = _outline(shapes.split(", "), side)
        if box := mask.getbbox():
            mask = mask.crop(box)
            surface = paint(material, rng.choice(colours), mask.size, rng)
            thing.alpha_composite(_rounded(surface, mask), box[:2])
    return thing.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else thing


def _outline(shapes: list[str], side: int) -> Image.Image:
    mask = Image.new("L", (2 * side, 2 * side))  # halved below, for smooth edges
    draw = ImageDraw.Draw(mask)
    for shape in shapes:
        kind, *numbers = shape.split()
        points = [float(number) * mask.width / _BOX for number in numbers]
        if kind == "oval":
            draw.ellipse(points, 255)
        elif kind == "box":
            draw.rounded_rectangle(points, side // 50, 255)
        elif kind == "line":
            draw.line(points[1:], 255, max(1, round(points[0])), joint="curve")
        else:
            draw.polygon(points, 255)
    return mask.reduce(2)


def _rounded(surface: Image.Image, mask: Image.Image) -> Image.Image:
    """Darkens it towards its lower right edge, as light from the upper left would."""
    depth = max(1, min(mask.size) // 8)
    lit = Image.new("L", mask.size)
    lit.paste(mask, (-depth, -depth))
    lit = lit.filter(ImageFilter.BoxBlur(depth)).point(lambda level: 135 + level * 120 // 255)
    shaded = ImageChops.multiply(surface, lit.convert("RGB"))
    shaded.putalpha(mask)
    return shaded
