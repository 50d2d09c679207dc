"""Videos in data files and in the Python API's chats, through to features and batch jobs."""

import base64
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import encoded, picture
from tests.support.videos import clip, moving_frames
from tests.test_batch_jobs import read, write_rows
from tests.test_data import turns
from tests.test_data_formats import parquet
from tgi_eagle import api
from tgi_eagle.api.chats import read_chat
from tgi_eagle.cli import app
from tgi_eagle.inputs.dataset.rows import Skips, read_rows, stream_rows
from tgi_eagle.inputs.video import MAX_VIDEO_BYTES, Video, VideoSampling
from tgi_eagle.train.features import Features
from tgi_eagle.train.settings import CaptureSettings
from tgi_eagle.train.store import Dataset, capture_manifest

FAMILY = "qwen2_5_vl"
CLIP, PICTURE = clip(1), picture(1)
FRAMES = tuple(encoded(frame, "JPEG") for frame in moving_frames(2, 2))
URI = f"data:video/mp4;base64,{base64.b64encode(CLIP).decode()}"
FRAMES_URI = "data:video/jpeg;base64," + ",".join(base64.b64encode(f).decode() for f in FRAMES)
ROW = {"messages": [{"role": "user", "content": "<video>What?"}], "videos": ["a.mp4"]}
PARTS = [
    ({"type": "video_url", "video_url": {"url": "a.mp4"}}, Video(CLIP)),
    ({"type": "video_url", "video_url": URI}, Video(CLIP)),
    ({"type": "video", "path": "a.mp4"}, Video(CLIP)),
    ({"type": "video", "url": "file://a.mp4"}, Video(CLIP)),
    ({"type": "video", "video": "a.mp4", "fps": 1}, Video(CLIP, VideoSampling(1.0))),
    ({"type": "video", "video": URI, "max_frames": 4.0}, Video(CLIP, VideoSampling(None, 4))),
    ({"type": "video", "video": "a.mp4", "nframes": 8}, Video(CLIP, VideoSampling(1000.0, 8))),
    ({"type": "video", "video": ["0.jpg", "1.jpg"], "fps": 3}, Video(FRAMES, VideoSampling(3.0))),
    ({"type": "video_url", "video_url": {"url": FRAMES_URI}}, Video(FRAMES)),
]
BAD_PARTS = [
    ({"video": "gone.mp4"}, "the video .*gone.mp4 does not exist"),
    ({"video": "http://127.0.0.1/a.mp4"}, "videos must be files or data URIs"),
    ({"video": "film.mp4"}, "exceeds the limit of 268,435,456 bytes"),
    ({"video": 7}, "a video must be a path"),
    ({"video": "a.mp4", "fps": 0}, '"fps" must be a number above 0'),
    ({"video": "a.mp4", "max_frames": 2.5}, '"max_frames" must be a whole number'),
    ({"video": "a.mp4", "video_start": 1}, '"video_start" is not supported'),
]


@pytest.fixture(autouse=True)
def _among_the_files(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    files = {"a.mp4": CLIP, "cut.mp4": CLIP[:600], "a.png": PICTURE}
    for name, content in (files | {"0.jpg": FRAMES[0], "1.jpg": FRAMES[1]}).items():
        Path(name).write_bytes(content)
    with Path("film.mp4").open("wb") as film:
        film.truncate(MAX_VIDEO_BYTES + 1)
    # A command sets the log level and some variables, which other tests must not inherit.
    with mock.patch.dict(os.environ), caplog.at_level("WARNING", "tgi_eagle"):
        yield


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


def rows(*records):
    return write_rows(Path("rows.jsonl"), records)


def parts_of(record):
    ((_, parts),) = turns(read_rows(rows(record))[0])
    return parts


def run(zoo, *arguments, family=FAMILY):
    flags = ("--model-id", zoo.folder(family), "--data", "rows.jsonl", "--max-new-tokens", 6)
    return CliRunner().invoke(app, [*map(str, (*arguments, *flags))], catch_exceptions=False)


@pytest.mark.parametrize(("part", "video"), PARTS)
def test_a_part_means_the_same_in_a_row_and_in_the_api(part, video):
    assert parts_of(asking(part)) == [video, "What?"]
    assert read_chat(asking(part)["messages"])[0].parts == [video, "What?"]


@pytest.mark.parametrize(("part", "cause"), BAD_PARTS)
def test_a_bad_part_is_refused_by_its_cause(part, cause):
    record = asking({"type": "video", **part})
    with pytest.raises(api.SetupError, match=f"rows.jsonl:1: .*{cause}"):
        parts_of(record)
    with pytest.raises(api.RequestError, match=cause):
        read_chat(record["messages"])


def test_listed_videos_go_to_their_marks():
    video = Video(CLIP)
    for record in (
        ROW,
        {"prompt": "<image>\nWhat?", "video": "a.mp4"},
        {"prompt": "What?", "video": URI},
        asking({"type": "video"}) | {"videos": ["a.mp4"]},
    ):
        assert parts_of(record) == [video, "What?"]
    both = {"prompt": "A<video>B<image>C<video>", "videos": ["a.mp4", ["0.jpg", "1.jpg"]]}
    assert parts_of(both | {"image": "a.png"}) == ["A", video, "B", PICTURE, "C", Video(FRAMES)]
    assert parts_of({"prompt": "<image><video>?", "image": "a.png"}) == [PICTURE, "<video>?"]
    with pytest.raises(api.SetupError, match="more places for videos than videos"):
        parts_of({"prompt": "<video><video>", "video": "a.mp4"})


def test_parquet_gives_the_same_rows_and_hash(tmp_path):
    listed = asking({"type": "video", "fps": 1.0}) | {"videos": ["a.mp4"]}
    records = [listed, asking({"type": "video", "path": "a.mp4"}, PARTS[0][0])]
    expected = Dataset.survey(rows(*records), Skips(strict=True))
    listed["videos"] = [{"bytes": CLIP, "path": "gone.mp4"}]
    data = Dataset.survey(parquet(tmp_path, records), Skips(strict=True))
    assert ([*map(turns, data)], data.content) == ([*map(turns, expected)], expected.content)


def test_the_api_tells_a_video_from_a_picture():
    gif = clip(1, container="gif")
    Path("unnamed").write_bytes(CLIP)
    given = [Path("a.mp4"), Path("unnamed"), CLIP, gif, {"type": "video", "video": gif}]
    assert read_chat(given)[0].parts == [*[Video(CLIP)] * 3, gif, Video(gif)]
    for container in ("webm", "mov"):
        assert read_chat(content := clip(1, container=container))[0].parts == [Video(content)]
    for kind in ("AVIF", "WEBP"):
        assert read_chat(content := picture(1, kind=kind))[0].parts == [content]
    with pytest.warns(UserWarning, match=r"that video, give Path\('a.mp4'\)"):
        read_chat("a.mp4")
    with pytest.raises(api.SetupError, match="exceeds the limit"):
        read_chat(Path("film.mp4"))


def test_a_batch_job_and_the_api_sample_as_their_flags_say(zoo):
    rows(ROW | {"videos": ["cut.mp4"]}, ROW)
    command = ("generate", "--out", "out.jsonl", "--draft", "none")
    assert "1 answered, 1 failed" in run(zoo, *command, "--video-fps", 3).stdout
    damaged, sound = read(Path("out.jsonl"))
    assert damaged["error"].startswith("video 1 cannot be used")
    model = api.load(zoo.folder(FAMILY), draft="none", video_fps=3)
    chats = [[Path("a.mp4"), "What?"], [{"type": "video", "video": "a.mp4", "fps": 1}, "What?"]]
    same, slower = model.generate_batch(chats, max_new_tokens=6)
    assert sound["text"] == same.text
    assert same.logprobs != slower.logprobs
    with pytest.raises(api.SetupError, match=r"holds answers .* --video-fps"):
        run(zoo, *command, "--video-fps", 1)

    for value in ("0", "nan", "1001"):
        assert run(zoo, *command, "--video-fps", value).exit_code == 2
    for name in ("video_fps", "video_max_frames"):
        with pytest.raises(api.SetupError, match=f"`{name}` must be"):
            api.load(zoo.folder(FAMILY), **{name: "4"})


def test_capture_skips_a_bad_video_and_keeps_samplings_apart(zoo, caplog):
    answered = ROW | {"messages": [*ROW["messages"], {"role": "assistant", "content": "It rolls."}]}
    rows(ROW | {"videos": ["cut.mp4"]}, ROW | {"videos": ["gone.mp4"]}, answered, ROW)
    summary = run(zoo, "capture", "--out", "few", "--video-max-frames", 4).stdout
    assert "holds 2 answers" in summary
    assert "1 with a missing video, 1 refused by the target" in summary
    assert "rows.jsonl:1: cut.mp4 cannot be used" in caplog.text
    video = Video(CLIP, VideoSampling(max_frames=4))
    prompt = zoo.target(FAMILY).input_processor.encode([video], add_special_tokens=False)
    for path in Path("few").glob("*.safetensors"):
        assert len(Features.load(path).image_positions) == len(prompt.images[0].positions)
    with pytest.raises(api.SetupError, match="made with other video_max_frames"):
        run(zoo, "capture", "--out", "few")


def test_a_manifest_names_only_the_settings_that_apply(zoo):
    def manifest(target, *records):
        data = Dataset.survey(rows(*records), Skips()).for_target(target)
        assert len(list(data)) == data.rows
        return capture_manifest(target, data, CaptureSettings())

    text, target = {"prompt": "Hi"}, zoo.target(FAMILY)
    plain = manifest(target, text)
    assert manifest(target, text, ROW).keys() - plain.keys() == {"video_fps", "video_max_frames"}
    assert manifest(zoo.target("gemma3"), ROW, text) == manifest(zoo.target("gemma3"), text)
    sampled = [manifest(target, asking(PARTS[2][0] | {"fps": fps}))["data"] for fps in (1, 2)]
    assert len(set(sampled)) == 2
    for name in ("int8", "int4", "fp8", "awq-int4"):
        quantised = replace(target, precision=target.precision._replace(name=name))
        assert manifest(quantised, text) == plain | {"quantize": name}


def test_rows_about_one_video_share_a_subject():
    path = rows(ROW, asking(PARTS[4][0]), {"prompt": "What?", "video": "cut.mp4"})
    first, second, other = (row.digests()[1] for row in stream_rows(path, Skips(strict=True)))
    assert first == second != other
