"""The starter data: its rows, its drawings, and that it leaves the held-out set alone."""

import importlib
import json
import re
from itertools import groupby
from pathlib import Path
from random import Random

import pytest
from PIL import Image

from tgi_eagle.core.shipped import HELD_OUT_REQUESTS
from tgi_eagle.inputs.dataset.rows import Skips, stream_rows
from tgi_eagle.train import starter
from tgi_eagle.train.starter import questions_about_any_picture, write_starter_rows
from tgi_eagle.train.starter.pictures import DRAWERS
from tgi_eagle.train.starter.questions import choose_questions
from tgi_eagle.train.starter.templates import Filler, read_table

HELD_OUT = HELD_OUT_REQUESTS.parent
UNFILLED = re.compile(r"\{[^{}\n]*\}")


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def leaks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HELD_OUT.parent / "recipe")
        return importlib.import_module("corpus.leaks")


@pytest.fixture(scope="module")
def held_out(leaks):
    return leaks.HeldOutSet(HELD_OUT)


def test_text_rows_are_distinct_complete_and_not_held_out(tmp_path, held_out):
    path = write_starter_rows(tmp_path, 4000, with_pictures=False)
    assert len(list(stream_rows(path, Skips(strict=True)))) == 4000
    rows = rows_of(path)
    assert len({json.dumps([row["prompt"], row.get("history")]) for row in rows}) == 4000
    for row in rows:
        held_out.check_prompt(row["prompt"])
        assert not UNFILLED.search(" ".join(map(str, row.values())))
    first = rows[:100]
    assert any("system" in row for row in first) and any("history" in row for row in first)
    assert list(tmp_path.iterdir()) == [path]


def test_a_few_rows_are_the_first_of_many_and_have_every_kind_of_picture(tmp_path):
    many = write_starter_rows(tmp_path / "many", 140, with_pictures=True)
    few = write_starter_rows(tmp_path / "few", 17, with_pictures=True)
    rows = rows_of(many)
    assert rows_of(few) == rows[:17]
    for picture in few.parent.glob("*.jpg"):
        assert picture.read_bytes() == (many.parent / picture.name).read_bytes()
    assert len(list(stream_rows(many, Skips(strict=True)))) == 140
    runs = [name for name, _ in groupby(row.get("image") for row in rows) if name]
    assert len(runs) == len(set(runs))
    assert {Path(name).stem.partition("-")[2] for name in runs} == set(DRAWERS)
    assert rows_of(write_starter_rows(tmp_path / "other", 17, True, seed=1)) != rows[:17]


@pytest.mark.parametrize("kind", DRAWERS)
def test_every_drawing_is_small_and_unlike_the_held_out_pictures(kind, held_out):
    rng, specs = Random(0), read_table(f"{kind}s")["pictures"]
    if kind == "chart":  # they are slow to draw
        specs = {spec["layout"]: spec for spec in specs}.values()
    for spec in specs:
        filled = Filler(rng).fill_table(spec)
        assert filled == spec or not UNFILLED.search(" ".join(map(str, filled.values())))
        image = DRAWERS[kind](filled, rng)
        assert max(image.size) <= 512 and image.mode == "RGB"
        darkest, lightest = image.convert("L").getextrema()
        assert lightest - darkest > 40, spec
        held_out.check_picture(image, str(spec))


def test_every_setting_that_a_scene_can_name_exists_and_can_be_drawn():
    rng, settings = Random(0), read_table("scenery")["settings"]
    specs = read_table("photos")["pictures"]
    named = {Filler(rng).fill(spec["setting"]) for spec in specs for _ in range(40)}
    assert named == set(settings)
    for setting in settings:
        assert DRAWERS["photo"]({"setting": setting}, rng).entropy() > 4


def test_no_question_is_held_out(held_out):
    for path in (Path(starter.__file__).parent / "data/questions").iterdir():
        for lines in read_table(f"questions/{path.stem}").values():
            for line in lines.splitlines():
                held_out.check_prompt(line)
    assert len(set(questions_about_any_picture())) >= 50


def test_most_questions_about_a_scene_say_what_it_shows():
    questions = choose_questions("photo", 40, Random(0), caption="a red barn")
    assert len(set(questions)) == 40
    assert 20 < sum("a red barn" in question for question in questions) < 40


def test_a_gap_is_filled_alike_twice_unless_it_is_numbered():
    for seed in range(20):
        text = Filler(Random(seed)).fill("{weekday},{weekday},{weekday2},{3-4},{x/y}")
        day, same, other, number, letter = text.split(",")
        assert day == same != other and number in "34" and letter in "xy"


def test_the_leak_check_finds_a_reworded_prompt_and_a_rescaled_picture(leaks, held_out):
    prompt = leaks.read_requests(HELD_OUT_REQUESTS)[0].prompt
    with pytest.raises(leaks.RecipeError, match="also in training"):
        held_out.check_prompt(f"Hello! {prompt.upper()}")
    with (
        Image.open(HELD_OUT / "moose.jpg") as image,
        pytest.raises(leaks.RecipeError, match="moose"),
    ):
        held_out.check_picture(image.reduce(2), "a copy")
