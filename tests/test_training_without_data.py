"""Training with no prompts of the user's: starter rows, or a folder of pictures."""

import io
import os
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image

from tests.support.checkpoints import picture
from tests.test_training import QUICK, SHORT, a_run, captured, interrupting
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train import starter_data
from tgi_eagle.train.small_pictures import prepare_small
from tgi_eagle.train.starter_data import picture_rows, starter_rows

BRIEF = replace(SHORT, max_new_tokens=6)


def encoded(seed, image_format):
    content = io.BytesIO()
    Image.open(io.BytesIO(picture(seed))).convert("RGB").save(content, image_format)
    return content.getvalue()


@pytest.fixture
def album(tmp_path):
    folder = tmp_path / "album"
    files = {
        "a.png": picture(0),
        "trip/día 1/B #2 100%.JPG": encoded(1, "JPEG"),
        "trip/scan": encoded(2, "TIFF"),
        os.fsdecode(b"caf\xe9\n<image>.avif"): encoded(3, "AVIF"),
        "notes.txt": b"not a picture",
        "._a.png": b"a resource fork",
        ".thumbnails/a.png": picture(4),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "loop").symlink_to(folder)
    return folder


def test_fewer_starter_rows_are_the_first_of_more(monkeypatch):
    monkeypatch.setattr(starter_data, "_FIRST_PART", 7)
    few, more = (starter_rows(True, count, False, Skips()) for count in (9, 16))
    rows = [row.digests() for row in more]
    assert [row.digests() for row in few] == rows[:9]
    assert len(set(rows)) == 16
    assert few.content == more.content != starter_rows(False, 9, False, Skips()).content


def test_every_picture_of_a_folder_gets_distinct_questions_that_stand_together(album, caplog):
    data = picture_rows(album, None, False, Skips(strict=True))
    rows = list(data)
    assert len({row.digests()[0] for row in rows}) == len(rows) == data.rows
    assert len(Counter(row.location for row in rows)) == 4
    assert [len({row.location for row in rows[i : i + 6]}) for i in (0, 6, 12, 18)] == [1] * 4
    assert len({row.location for row in rows[:24]}) == 4
    assert "Skipping what is not a picture, 2 in all" in caplog.text

    moved = album.rename(album.with_name("moved"))
    assert picture_rows(moved, 5, True, Skips()).content == data.content
    (moved / "new.png").write_bytes(picture(5))
    assert picture_rows(moved, 5, True, Skips()).content != data.content


def test_a_bad_picture_is_named_once_and_the_others_are_answered(zoo, album, tmp_path, caplog):
    (album / "cut.png").write_bytes(picture(6)[:60])
    (album / "gone.jpg").symlink_to("nowhere")
    data = picture_rows(album, 30, False, Skips())
    files = captured(zoo.target("idefics3"), data, tmp_path / "features", BRIEF)
    assert len({files[index].subject for index in range(len(files.names))}) == 4
    assert data.skips.counts["with a missing image"] == 1
    assert data.skips.counts["refused by the target"] == 6
    assert caplog.text.count("cut.png: the picture cannot be used: it is damaged") == 1
    with pytest.raises(SetupError, match=r"gone\.jpg: No such file"):
        picture_rows(album, 30, False, Skips(strict=True))


def test_a_folder_that_cannot_give_what_is_asked_is_refused(album, tmp_path):
    (tmp_path / "chats").mkdir()
    (tmp_path / "chats/rows.jsonl").write_text('{"prompt": "Hi"}')
    with pytest.raises(SetupError, match="holds no pictures; for chats, give the file"):
        picture_rows(tmp_path / "chats", None, False, Skips())
    with pytest.raises(SetupError, match="--starter-rows can be at most"):
        picture_rows(album, 10**6, False, Skips())


@pytest.mark.parametrize("source", ["starter", "folder"])
def test_a_stopped_run_resumes_and_fewer_rows_reuse_its_answers(zoo, album, tmp_path, source):
    def data(rows):
        if source == "folder":
            return picture_rows(album, rows, False, Skips())
        return starter_rows(True, rows, False, Skips())

    target, settings = zoo.target("idefics3"), replace(QUICK, epochs=1)
    whole = a_run(target, tmp_path / "whole", settings).from_data(data(14), BRIEF)
    out = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        a_run(target, out, settings, progress=interrupting("Capturing")).from_data(data(14), BRIEF)
    written = {path: path.stat().st_ino for path in out.glob("work/*/0*")}
    assert a_run(target, out, settings).from_data(data(14), BRIEF) == whole
    assert a_run(target, out, settings).from_data(data(5), BRIEF).answers <= 5 < whole.answers
    assert len(written) > 6
    assert all(path.stat().st_ino == inode for path, inode in written.items())
    assert len(list(out.glob("work/features-*"))) == 1


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl"])
def test_most_pictures_are_small_unless_an_edge_is_given(zoo, album, family):
    target = zoo.target(family)
    processor = target.input_processor

    def tiles(prepare):
        processor.image_cache.clear()
        return len(prepare(picture(7, (90, 80))).tiles)

    usual = tiles(lambda content: processor.prepare_image(content, "it"))
    small = tiles(lambda content: prepare_small(target, content, "ffff"))
    larger = tiles(lambda content: prepare_small(target, content, "0000"))
    processor.image_cache.clear()
    assert (small, larger, usual > 1) == ((1, 5, True) if family == "idefics3" else (1, 1, False))
    data = picture_rows(album, 1, False, Skips())
    assert data.shrinks_pictures(target)
    assert not data.shrinks_pictures(replace(target, max_image_edge=64))
