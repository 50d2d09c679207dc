"""Write the held-out pictures and their requests."""

import io
from pathlib import Path
from random import Random

from PIL import Image

from tgi_eagle.train.starter.pictures import DRAWERS

from .common import RecipeError, read_toml
from .debian import PackageCache
from .request_file import Request, write_requests

MAX_FILE_BYTES = 50_000  # These pictures are committed, so they stay small.


def write_held_out(folder: Path, packages: PackageCache) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    requests = []
    for spec in read_toml("held_out.toml")["pictures"]:
        name = spec["name"]
        if spec["kind"] == "photo":
            image = packages.read_picture(spec["package"], spec["folder"], spec["file"])
        else:
            image = DRAWERS[spec["kind"]](spec, Random(name))
        (folder / name).write_bytes(_encode_small_jpeg(image, name))
        requests.append(Request(spec["prompt"], name))
    write_requests(folder / "requests.jsonl", requests)


def _encode_small_jpeg(image: Image.Image, name: str) -> bytes:
    for quality in range(90, 40, -5):
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=quality, optimize=True)
        if buffer.tell() <= MAX_FILE_BYTES:
            return buffer.getvalue()
    raise RecipeError(f"{name} does not fit in {MAX_FILE_BYTES} bytes")
