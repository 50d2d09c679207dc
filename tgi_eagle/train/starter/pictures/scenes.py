"""Draws scenes that stand in for photographs: a subject in a setting, as a lens would show it."""

from random import Random

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter

from tgi_eagle.train.starter.pictures.surfaces import Size, noise, paint
from tgi_eagle.train.starter.pictures.things import draw_thing
from tgi_eagle.train.starter.templates import Filler, Table, read_table

_SIZES = ((448, 336), (448, 300), (448, 300), (384, 384), (336, 448))
_MONOCHROME_SHARE = 0.07


def draw_scene(spec: Table, rng: Random) -> Image.Image:
    setting = Filler(rng).fill_table(read_table("scenery")["settings"][spec["setting"]])
    generator = np.random.default_rng(rng.getrandbits(64))
    scene = Image.new("RGB", rng.choice(_SIZES))
    for layer in setting["layers"]:
        _lay(scene, layer, generator)
    for props in setting.get("props", []):
        _place(scene, props, generator, is_centred=False)
    if "subjects" in spec:
        scene = scene.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 4)))
        for subject in spec["subjects"]:
            _place(scene, subject, generator, is_centred=subject is spec["subjects"][0])
    return _photographed(scene, generator)


def _lay(scene: Image.Image, layer: str, rng: Generator) -> None:
    """A layer is "material colour top relief". It covers all that lies below its upper edge."""
    material, colour, *numbers = layer.split()
    top, relief = (int(number) * scene.height // 100 for number in numbers)
    edge = top + relief * noise((scene.width, 1), rng, 130, 1, octaves=5)[0]
    start = int(edge.min().clip(0, scene.height - 1))
    size = (scene.width, scene.height - start)
    below = np.arange(start, scene.height)[:, None] >= edge
    scene.paste(paint(material, colour, size, rng), (0, start), Image.fromarray(below))


def _place(scene: Image.Image, things: str, rng: Generator, is_centred: bool) -> None:
    """`things` is "name colour count size base". They stand in a row, at `base` from the top."""
    name, colour, *numbers = things.split()
    count, size, base = map(int, numbers)
    for index in range(count):
        side = round(min(scene.size) * size / 100 * rng.uniform(0.85, 1.1))
        place = rng.uniform(0.4, 0.6) if is_centred else rng.uniform(0.1, 0.9)
        left = round((index + place) / count * scene.width - side / 2)
        bottom = round(scene.height * (base + rng.uniform(-2, 2)) / 100)
        scene.paste("black", (left, bottom - side // 8), _shadow((side, side // 5 + 1)))
        thing = draw_thing(name, colour, side, rng)
        scene.paste(thing, (left, bottom - side), thing)


def _shadow(size: Size) -> Image.Image:
    width, height = size
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((width * 0.2, height * 0.3, width * 0.8, height * 0.7), 90)
    return mask.filter(ImageFilter.BoxBlur(height / 5))


def _photographed(scene: Image.Image, rng: Generator) -> Image.Image:
    """Uneven light, dull colours and grain keep a model from calling it a cartoon."""
    saturation = 0 if rng.random() < _MONOCHROME_SHARE else rng.uniform(0.7, 1)
    scene = ImageEnhance.Color(scene).enhance(saturation)
    scene = scene.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.2)))
    light = 10 * noise(scene.size, rng, 200, 200) + 4 * noise(scene.size, rng, 2, 2, octaves=1)
    grain = Image.fromarray((128 + light).clip(0, 255).astype(np.uint8))
    return ImageChops.add(scene, grain.convert("RGB"), offset=-128)
