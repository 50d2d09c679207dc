"""Assemble and write the training corpus."""

from pathlib import Path
from random import Random

from PIL import Image

from .charts import draw_chart
from .common import Picture, read_toml
from .debian import PackageCache
from .documents import draw_document
from .prompts import choose_questions, choose_text_prompts
from .request_file import Request, write_requests
from .screenshots import draw_screenshot

DRAWERS = {"chart": draw_chart, "document": draw_document, "screenshot": draw_screenshot}


def collect_pictures(packages: PackageCache, seed: int, crop: bool) -> list[Picture]:
    images: list[tuple[str, Image.Image]] = []
    crops = Random(f"crops {seed}")
    for source in read_toml("packaged_pictures.toml")["sources"]:
        for name in source["files"]:
            image = packages.read_picture(source["package"], source["folder"], name)
            images.append((source["kind"], _cropped(image, crops) if crop else image))
    rng = Random(f"pictures {seed}")
    for kind, draw in DRAWERS.items():
        images += [(kind, draw(spec, rng)) for spec in read_toml(f"{kind}s.toml")["pictures"]]
    return [
        Picture(f"pictures/{kind}-{number:03}.jpg", kind, image)
        for number, (kind, image) in enumerate(images)
    ]


def _cropped(image: Image.Image, rng: Random) -> Image.Image:
    """A part of a picture draws another description from the model than the whole does."""
    width, height = (round(side * rng.uniform(0.5, 0.8)) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def compose_requests(pictures: list[Picture], seed: int) -> list[Request]:
    """Keep each picture's requests adjacent, in an order that makes any prefix a fair sample."""
    rng = Random(f"requests {seed}")
    text_prompts = choose_text_prompts(rng)
    requests: list[Request] = []
    for position, picture in enumerate(rng.sample(pictures, len(pictures))):
        requests += [Request(text, picture.path) for text in choose_questions(picture.kind, rng)]
        start = position * len(text_prompts) // len(pictures)
        stop = (position + 1) * len(text_prompts) // len(pictures)
        requests += [Request(text) for text in text_prompts[start:stop]]
    return requests


def write_corpus(folder: Path, pictures: list[Picture], requests: list[Request]) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for picture in pictures:
        picture.image.save(folder / picture.path, quality=92)
    write_requests(folder / "train.jsonl", requests)
