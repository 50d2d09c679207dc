"""Videos against transformers in float32: sampling, pixels, prompts, positions and logits."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.support.checkpoints import QWEN_VISION_FAMILIES, VIDEO_FAMILIES, edit_json
from tests.support.driving import make_request
from tests.support.video_chats import frame_list, video_parts
from tests.support.video_oracle import VideoOracle, sampling_at_most, video_options
from tests.support.videos import clip
from tests.test_shims import assert_matches_transformers
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.video import Video, VideoSampling

oracle_of = cache(VideoOracle)


def assert_same_inputs(target, oracle, video):
    """Pixels may differ by the rounding of their normalisation, which is far below one level."""
    target.input_processor.image_cache.clear()
    prompt, expected = make_request(target, [video, "?"], 1).prompt, oracle.inputs([video, "?"])
    assert prompt.tokens == expected["input_ids"][0].tolist()
    pixels = target.vision.pixel_values(torch.cat(prompt.images[0].image.tiles))
    theirs = expected["pixel_values"][0] if oracle.family == "smolvlm" else None
    theirs = expected["pixel_values_videos"] if theirs is None else theirs
    torch.testing.assert_close(pixels, theirs, atol=1e-6, rtol=0)
    if oracle.family in QWEN_VISION_FAMILIES:
        positions, _ = oracle.model.model.get_rope_index(**expected)
        assert [list(prompt.rotary(i)) for i in range(len(prompt.tokens))] == positions[
            :, 0
        ].T.tolist()


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_a_video_beside_an_image_matches_transformers(zoo, family):
    oracle, parts = oracle_of(zoo.folder(family), family), video_parts()
    assert_matches_transformers(zoo.target(family), oracle, parts)
    assert_matches_transformers(zoo.target(family), oracle, parts[::-1], max_prefill_tokens=7)


@pytest.mark.parametrize("family", QWEN_VISION_FAMILIES)
def test_two_videos_match_transformers(zoo, family):
    parts = [frame_list(5, (60, 90), 0.3), frame_list(4, (120, 30), 0.3), "Which?"]
    assert_matches_transformers(zoo.target(family), oracle_of(zoo.folder(family), family), parts)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_odd_tiny_and_thin_clips_give_the_same_inputs(zoo, family):
    target, oracle = zoo.target(family), oracle_of(zoo.folder(family), family)
    for video in (
        Video(clip(1, frames=40, size=(70, 130), fps=3), VideoSampling(0.7, 5)),
        frame_list(3, (2, 2)),
        frame_list(2, (5, 700), fps=0.015),
        frame_list(7, (333, 77), fps=2.9),
    ):
        assert_same_inputs(target, oracle, video)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_sampling_picks_the_frames_that_transformers_picks(zoo, family):
    from transformers.video_utils import VideoMetadata

    ours = zoo.target(family).input_processor.videos
    theirs = oracle_of(zoo.folder(family), family).processor
    samplings = [VideoSampling(), VideoSampling(0.3), VideoSampling(50, 7), VideoSampling(1, 2)]
    for sampling in samplings:
        video = Video(b"", sampling)
        options, resolved = video_options(family, video), ours.resolve(video).sampling
        with sampling_at_most(theirs, family, video):
            for frames in (*range(2, 64), 299, 1800, 108_001):
                for fps in (1, 12.5, 30_000 / 1001):
                    header = SimpleNamespace(frames=frames, fps=fps)
                    indices = ours.processor.sample(header, resolved.fps, resolved.max_frames)
                    metadata = VideoMetadata(frames, fps, duration=frames / fps)
                    expected = theirs.video_processor.sample_frames(metadata, **options).tolist()
                    # Qwen2-VL's can name a frame past the end, and then it fails.
                    assert indices == [index for index in expected if index < frames]


def _as_in_older_repositories(folder):
    (folder / "video_preprocessor_config.json").unlink()
    edit_json(folder / "preprocessor_config.json", min_pixels=3136, max_pixels=12_845_056)


def _within_processor_config(folder):
    settings = json.loads((folder / "video_preprocessor_config.json").read_text())
    settings |= {"resample": 2, "cap_pixels_per_frame": True, "max_video_tokens": 3}
    settings["size"]["longest_edge"] *= 100
    edit_json(folder / "processor_config.json", video_processor=settings)


def _without_a_size(folder):
    path = folder / "video_preprocessor_config.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "size"})
    )


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("qwen2_5_vl", _as_in_older_repositories),
        ("qwen3_vl", _within_processor_config),
        ("smolvlm", _without_a_size),
    ],
)
def test_settings_are_read_where_transformers_reads_them(zoo, tmp_path, family, edit):
    folder = shutil.copytree(zoo.folder(family), tmp_path / "model")
    edit(folder)
    target = open_target(ModelOptions(str(folder), backend="cpu"))
    assert_same_inputs(target, VideoOracle(folder, family), frame_list(4, (640, 360)))
