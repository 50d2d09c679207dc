"""Assemble and write the training corpus."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

from PIL import Image, ImageOps

from tgi_eagle.core.files import write_atomically
from tgi_eagle.train.starter.pictures import Drawing, drawings
from tgi_eagle.train.starter.questions import choose_questions
from tgi_eagle.train.starter.text_prompts import text_rows

from .common import read_toml
from .debian import PackageCache
from .leaks import HeldOutSet

ROWS_FILE = "corpus.jsonl"

_SEED = 0
_QUESTIONS_PER_PICTURE = 5
_CROPPED_KINDS = ("photo", "illustration")
_CROP_SHARES = ((0.65, 0.9), (0.4, 0.65))  # of each side, for a wide crop and a close one
# Fewer scenes than the starter data has, since here there are real photographs.
_DRAWN_MIX = {"photo": 4, "chart": 6, "document": 6, "screenshot": 3, "diagram": 1}
_DRAWN_PICTURES = 1000
_TEXT_ROWS = 1400


def write_corpus(folder: Path, packages: PackageCache, held_out: HeldOutSet) -> Counter[str]:
    """Returns how many pictures of each kind it wrote. The rows come last, and whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ROWS_FILE).unlink(missing_ok=True)
    rng, counts = Random(f"questions {_SEED}"), Counter[str]()
    groups = [[row] for row in islice(text_rows(_SEED), _TEXT_ROWS)]
    for origin, (kind, image, caption) in _pictures(packages):
        name = f"{counts.total():04}-{origin}-{kind}.jpg"
        held_out.check_picture(image, name)
        image.save(folder / name, quality=92)
        counts[f"{origin} {kind}"] += 1
        questions = choose_questions(kind, _QUESTIONS_PER_PICTURE, rng, caption)
        groups.append([{"image": name, "prompt": question} for question in questions])
    rng.shuffle(groups)  # so that any prefix is a fair sample
    rows = [row for group in groups for row in group]
    for row in rows:
        held_out.check_prompt(row["prompt"])
    write_atomically(folder / ROWS_FILE, "".join(json.dumps(row) + "\n" for row in rows).encode())
    return counts


def _pictures(packages: PackageCache) -> Iterator[tuple[str, Drawing]]:
    rng = Random(f"crops {_SEED}")
    for source in read_toml("packaged_pictures.toml")["sources"]:
        kind = source["kind"]
        for name in source["files"]:
            image = packages.read_picture(source["package"], source["folder"], name)
            yield "whole", Drawing(kind, image)
            for shares in _CROP_SHARES if kind in _CROPPED_KINDS else ():
                yield "cropped", Drawing(kind, _cropped(image, shares, rng))
    for drawing in islice(drawings(_SEED, _DRAWN_MIX), _DRAWN_PICTURES):
        yield "drawn", drawing


def _cropped(image: Image.Image, shares: tuple[float, float], rng: Random) -> Image.Image:
    """A part of a picture draws another description from the model than the whole does."""
    width, height = (round(side * rng.uniform(*shares)) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    part = image.crop((left, top, left + width, top + height))
    if rng.random() < 0.3:
        part = ImageOps.mirror(part)
    return ImageOps.grayscale(part).convert("RGB") if rng.random() < 0.06 else part
