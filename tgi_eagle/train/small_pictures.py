"""Prepares a picture at a size that leaves the time to its answers.

SmolVLM cuts any picture into up to 17 tiles, which cost as much as thousands of answer tokens. A
draft learns as much from an answer about one tile.
"""

from functools import partial

from PIL import Image

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.inputs.images import decode_image, within_edge
from tgi_eagle.inputs.prompt import ImageItem
from tgi_eagle.loading.target import Target
from tgi_eagle.shims.base import TiledVision, Vision
from tgi_eagle.shims.idefics3 import Idefics3Vision

_EDGE = 512  # for a family whose tokens follow the picture's size
# One in so many has twice the edge, so that the draft has met the marks between tiles.
_PICTURES_PER_LARGER_ONE = 16


def prepare_small(target: Target, content: bytes, subject: str) -> ImageItem:
    vision = target.vision
    assert vision is not None
    is_larger = int(subject[:4], 16) % _PICTURES_PER_LARGER_ONE == 0
    resize = partial(_resize, vision, scale=2 if is_larger else 1)
    try:
        return target.input_processor.image_cache.get(
            content, lambda: vision.prepare(decode_image(content, resize))
        )
    except (RequestError, ValueError, ArithmeticError) as error:
        raise RequestError(f"the picture cannot be used: {one_line(error)}") from error


def _resize(vision: Vision, picture: Image.Image, scale: int) -> Image.Image:
    if isinstance(vision, Idefics3Vision):  # its own resizing would scale the picture up again
        processor = vision.image_processor
        ratio = scale * processor.max_image_size["longest_edge"] / max(picture.size)
        width, height = (max(1, round(ratio * side)) for side in picture.size)
        return picture.resize((width, height), processor.resample)
    if isinstance(vision, TiledVision):  # every picture is one tile
        return vision.resize(picture)
    return vision.resize(within_edge(picture, scale * _EDGE))
