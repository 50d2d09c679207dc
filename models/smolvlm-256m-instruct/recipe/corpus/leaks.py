"""Refuse a training corpus that shares a prompt or a picture with the held-out set."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .common import RecipeError
from .request_file import read_requests

THUMBNAIL_SIZE = (96, 96)
# Rescaled or recompressed copies score close to 1; different pages in one layout score lower.
SAME_PICTURE_CORRELATION = 0.9


class HeldOutSet:
    def __init__(self, folder: Path) -> None:
        requests = [each for path in folder.glob("*.jsonl") for each in read_requests(path)]
        self._prompts = {_wording(request.prompt): request.prompt for request in requests}
        self._thumbnails = {}
        for path in folder.glob("*.jpg"):
            with Image.open(path) as image:
                self._thumbnails[path.name] = _thumbnail(image)

    def check_prompt(self, prompt: str) -> None:
        """Refuses it even if a held-out prompt is only a part of it."""
        wording = _wording(prompt)
        for held_out_wording, held_out_prompt in self._prompts.items():
            if held_out_wording in wording:
                raise RecipeError(f"held-out prompt {held_out_prompt!r} is also in training")

    def check_picture(self, image: Image.Image, name: str) -> None:
        thumbnail = _thumbnail(image)
        for held_out_name, held_out_thumbnail in self._thumbnails.items():
            if thumbnail @ held_out_thumbnail >= SAME_PICTURE_CORRELATION:
                raise RecipeError(f"held-out {held_out_name} looks like training {name}")


def _wording(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold()))


def _thumbnail(image: Image.Image) -> NDArray[np.float64]:
    """A unit vector of left-to-right changes in brightness.

    Brightness itself would make any two pages with the same banner look alike, whatever they say.
    """
    grey = image.convert("L").resize(THUMBNAIL_SIZE, Image.Resampling.LANCZOS)
    changes = np.diff(np.array(grey, dtype=np.float64), axis=1).ravel()
    return changes / max(float(np.linalg.norm(changes)), 1e-9)
