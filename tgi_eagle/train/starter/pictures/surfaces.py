"""Materials that a scene is painted with. Each is a pattern of light on one colour."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageColor

from tgi_eagle.train.starter.templates import read_table

Size = tuple[int, int]  # width, height
Field = NDArray[np.float32]  # [height, width], around 0
Material = Callable[[Size, Generator], Field]


def paint(material: str, colour: str, size: Size, rng: Generator) -> Image.Image:
    light = MATERIALS[material](size, rng)
    rgb = ImageColor.getrgb(read_table("scenery")["colours"].get(colour, colour))
    tint = np.array(rgb, np.float32) * rng.uniform(0.93, 1.07, 3)
    # Light blends to white and shade to black, as a highlight and a shadow do.
    levels = np.linspace(-1, 1, 256)[:, None]
    palette = (tint + levels * np.where(levels > 0, 255 - tint, tint)).clip(0, 255)
    indexed = Image.fromarray((127.5 * (light.clip(-1, 1) + 1)).astype(np.uint8))
    indexed.putpalette(palette.astype(np.uint8).tobytes())
    return indexed.convert("RGB")


def noise(size: Size, rng: Generator, across: float, down: float, octaves: int = 3) -> Field:
    """Smooth, with blotches of `across` by `down` pixels and ever finer ones upon them."""
    field = np.zeros((2, 2), np.float32)
    for octave in range(octaves):
        scale = 2**octave
        cells = (int(size[0] * scale / across) + 2, int(size[1] * scale / down) + 2)
        field = _resized(field, cells) + 0.6**octave * rng.standard_normal(cells[::-1], np.float32)
    return _resized(field, size)


def _resized(field: Field, size: Size) -> Field:
    return np.asarray(Image.fromarray(field).resize(size, Image.Resampling.BICUBIC))


def _down(size: Size) -> Field:
    """From 0 at the top to 1 at the bottom."""
    return np.linspace(0, 1, size[1], dtype=np.float32)[:, None].repeat(size[0], axis=1)


def _mottled(strength: float, across: int, down: int, octaves: int) -> Material:
    def mottle(size: Size, rng: Generator) -> Field:
        return strength * noise(size, rng, across, down, octaves) - 0.2 * _down(size)

    return mottle


def _sky(size: Size, rng: Generator) -> Field:
    clouds = noise(size, rng, 160, 50, octaves=5) - rng.uniform(0, 1)
    light: Field = 0.7 * _down(size) + 0.6 * clouds.clip(0)
    return light


def _stars(size: Size, rng: Generator) -> Field:
    points: Field = (noise(size, rng, 2, 2, octaves=1) - 2.2).clip(0) * 2
    return points + 0.04 * noise(size, rng, 90, 90)


def _grass(size: Size, rng: Generator) -> Field:
    blades = noise(size, rng, 3, 10, octaves=2) * (0.1 + 0.15 * _down(size))
    return (blades + 0.08 * noise(size, rng, 70, 14) - 0.15).astype(np.float32)


def _grid(across: int, down: int, shift: float, joint: float) -> Material:
    """Bricks, tiles or planks. Every other row is shifted by `shift` of one."""

    def lay(size: Size, rng: Generator) -> Field:
        y = np.arange(size[1])[:, None]
        x = np.arange(size[0]) + (y // down % 2 * shift * across).astype(int)
        tones = rng.normal(0, 0.08, (size[1] // down + 1, size[0] // across + 2))
        light = tones[y // down, x // across] + 0.06 * noise(size, rng, across / 3, 3, octaves=2)
        return np.where((y % down < 2) | (x % across < 2), joint, light).astype(np.float32)

    return lay


MATERIALS: dict[str, Material] = {
    "sky": _sky,
    "stars": _stars,
    "grass": _grass,
    "smooth": _mottled(0.04, 120, 120, 2),
    "blur": _mottled(0.25, 70, 70, 2),
    "cloth": _mottled(0.09, 14, 50, 3),
    "fur": _mottled(0.12, 9, 16, 3),
    "sand": _mottled(0.07, 30, 10, 4),
    "rock": _mottled(0.2, 36, 36, 5),
    "leaves": _mottled(0.26, 12, 10, 3),
    "water": _mottled(0.14, 44, 6, 3),
    "wood": _grid(260, 34, 0.4, -0.5),
    "brick": _grid(36, 15, 0.5, 0.35),
    "tiles": _grid(40, 40, 0, -0.25),
    "windows": _grid(11, 14, 0, -0.55),
}
