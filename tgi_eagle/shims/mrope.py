"""M-RoPE: where the Qwen vision models place a prompt on the axes of time, height and width."""

from itertools import product

from tgi_eagle.core.step import RotaryLayout, RotaryPosition
from tgi_eagle.inputs.prompt import PlacedImage, linear_layout


def mrope_layout(images: list[PlacedImage]) -> RotaryLayout:
    """An image is a grid at one moment, and the text resumes after its longer side."""
    known: list[RotaryPosition] = []
    delta = 0  # rotary position minus logical position, for text
    for placed in images:
        assert placed.image.grid is not None
        height, width = placed.image.grid
        known += [linear_layout(i + delta) for i in range(len(known), placed.positions[0])]
        origin = len(known) + delta
        cells = product(range(height), range(width))
        known += [(origin, origin + y, origin + x) for y, x in cells]
        delta = origin + max(height, width) - len(known)
    return lambda i: known[i] if i < len(known) else linear_layout(i + delta)
