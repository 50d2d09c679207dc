"""Assemble and write the training corpus."""

from itertools import islice
from pathlib import Path
from random import Random

from PIL import Image

from tgi_eagle.train.starter.pictures import DRAWERS
from tgi_eagle.train.starter.questions import choose_questions
from tgi_eagle.train.starter.templates import read_table
from tgi_eagle.train.starter.text_prompts import text_rows

from .common import Part, Picture, read_toml
from .debian import PackageCache
from .request_file import Request, write_requests

PARTS = (
    Part("whole", seed=0, is_cropped=False, questions_per_picture=8, long_answer_share=0.7),
    Part("cropped", seed=1, is_cropped=True, questions_per_picture=12, long_answer_share=1.0),
)


def collect_pictures(packages: PackageCache, part: Part) -> list[Picture]:
    images: list[tuple[str, Image.Image]] = []
    crops = Random(f"crops {part.seed}")
    for source in read_toml("packaged_pictures.toml")["sources"]:
        for name in source["files"]:
            image = packages.read_picture(source["package"], source["folder"], name)
            images.append((source["kind"], _cropped(image, crops) if part.is_cropped else image))
    rng = Random(f"pictures {part.seed}")
    for kind, draw in DRAWERS.items():
        images += [(kind, draw(spec, rng)) for spec in read_table(f"{kind}s")["pictures"]]
    return [
        Picture(f"{part.name}/{kind}-{number:03}.jpg", kind, image)
        for number, (kind, image) in enumerate(images)
    ]


def _cropped(image: Image.Image, rng: Random) -> Image.Image:
    """A part of a picture draws another description from the model than the whole does."""
    width, height = (round(side * rng.uniform(0.5, 0.8)) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def compose_requests(pictures: list[Picture], part: Part) -> list[Request]:
    """Keep each picture's requests adjacent, in an order that makes any prefix a fair sample."""
    rng = Random(f"requests {part.seed}")
    text_prompts = [row["prompt"] for row in islice(text_rows(part.seed), 250)]
    requests: list[Request] = []
    for position, picture in enumerate(rng.sample(pictures, len(pictures))):
        questions = choose_questions(picture.kind, part.questions_per_picture, rng)
        requests += [Request(text, picture.path) for text in questions]
        start = position * len(text_prompts) // len(pictures)
        stop = (position + 1) * len(text_prompts) // len(pictures)
        requests += [Request(text) for text in text_prompts[start:stop]]
    return requests


def write_part(folder: Path, part: Part, pictures: list[Picture], requests: list[Request]) -> None:
    (folder / part.name).mkdir(parents=True, exist_ok=True)
    for picture in pictures:
        picture.image.save(folder / picture.path, quality=92)
    write_requests(folder / f"{part.name}.jsonl", requests)
