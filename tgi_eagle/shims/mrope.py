"""M-RoPE: where the Qwen vision models place a prompt on the axes of time, height and width."""

from collections.abc import Iterator
from itertools import product

from tgi_eagle.core.step import RotaryLayout, RotaryPosition
from tgi_eagle.inputs.prompt import Grid, PlacedImage, linear_layout


def mrope_layout(images: list[PlacedImage]) -> RotaryLayout:
    """A block's three axes start together, and the text resumes after the furthest."""
    known: list[RotaryPosition] = []
    delta = 0  # rotary position minus logical position, for text
    for start, times, (height, width) in _blocks(images):
        known += [linear_layout(i + delta) for i in range(len(known), start)]
        origin = len(known) + delta
        cells = product(times, range(height), range(width))
        known += [(origin + t, origin + y, origin + x) for t, y, x in cells]
        delta = origin + max(times[-1] + 1, height, width) - len(known)
    return lambda i: known[i] if i < len(known) else linear_layout(i + delta)


def _blocks(images: list[PlacedImage]) -> Iterator[tuple[int, tuple[int, ...], Grid]]:
    """Each run of placeholders: its logical position, the times of its tiles, and their grid."""
    for placed in images:
        grid, times = placed.image.grid, placed.image.times
        assert grid is not None
        if times:
            yield placed.positions[0], times, grid
        else:  # an image, or a video each of whose tiles is placed as one
            for start in placed.positions[:: grid[0] * grid[1]]:
                yield start, (0,), grid
