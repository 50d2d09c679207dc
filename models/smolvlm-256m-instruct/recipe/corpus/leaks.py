"""Refuse a training corpus that shares a prompt or a picture with the held-out set."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .common import Picture, RecipeError
from .request_file import Request, read_requests

THUMBNAIL_SIZE = (96, 96)
# Rescaled or recompressed copies score close to 1; different pages in one layout score lower.
SAME_PICTURE_CORRELATION = 0.9


def check_against_held_out(pictures: list[Picture], requests: list[Request], folder: Path) -> None:
    training_wordings = {_wording(request.prompt) for request in requests}
    training_thumbnails = np.stack([_thumbnail(picture.image) for picture in pictures])
    for request in [
        *read_requests(folder / "requests.jsonl"),
        *read_requests(folder / "text.jsonl"),
        *read_requests(folder / "batch.jsonl"),
    ]:
        if _wording(request.prompt) in training_wordings:
            raise RecipeError(f"held-out prompt {request.prompt!r} is also in training")
        if request.picture_path is None:
            continue
        with Image.open(folder / request.picture_path) as image:
            correlations = training_thumbnails @ _thumbnail(image)
        if correlations.max() >= SAME_PICTURE_CORRELATION:
            twin = pictures[int(correlations.argmax())]
            raise RecipeError(f"held-out {request.picture_path} looks like training {twin.path}")


def _wording(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold()))


def _thumbnail(image: Image.Image) -> NDArray[np.float64]:
    """A unit vector of left-to-right changes in brightness.

    Brightness itself would make any two pages with the same banner look alike, whatever they say.
    """
    grey = image.convert("L").resize(THUMBNAIL_SIZE, Image.Resampling.LANCZOS)
    changes = np.diff(np.array(grey, dtype=np.float64), axis=1).ravel()
    return changes / max(float(np.linalg.norm(changes)), 1e-9)
