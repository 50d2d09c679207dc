"""Videos in a prompt: limits, refusals, flags, typed placeholders and the caches."""

import math
import shutil
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import TOKEN, VIDEO_FAMILIES, edit_json, picture
from tests.support.driving import answer, assert_same_answer, make_engine, make_request
from tests.support.gpu import cuda_target
from tests.support.scripted import ScriptedDrafter
from tests.support.video_chats import frame_list
from tests.support.videos import clip
from tgi_eagle.core.errors import RequestError, SetupError, TemplateError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine import encoder_batches
from tgi_eagle.engine.builder import open_target
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.inputs import video_preparer
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.chat_template import ChatTemplate
from tgi_eagle.inputs.processor import MAX_VIDEOS
from tgi_eagle.inputs.video import Video, VideoSampling


def encode(target, *parts, **options):
    return target.input_processor.encode(parts, add_special_tokens=False, **options)


def opened(folder, **options):
    return open_target(ModelOptions(str(folder), backend="cpu", **options))


def pretend_header(monkeypatch, frames, fps=30, size=(1920, 1080)):
    """Every clip has this header. Reading its frames raises `LookupError`, with their number."""

    def read(indices):
        raise LookupError(len(indices))

    @contextmanager
    def open_clip(video):
        header = {"frames": frames, "fps": fps, "width": size[0], "height": size[1]}
        yield SimpleNamespace(**header, is_sampled=False, read=read)

    monkeypatch.setattr(video_preparer, "open_clip", open_clip)


def frames_read(target, sampling=None):
    with pytest.raises(LookupError) as caught:
        encode(target, Video(b"a clip", sampling or VideoSampling()))
    return caught.value.args[0]


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_speculation_changes_no_bit(zoo, family):
    target, sampling = zoo.target(family), {"seed": 7, "temperature": 0.7}
    parts = [frame_list(3, fps=0.1), "and", picture(0), "?"]  # its times run ahead of its tokens
    request = make_request(target, parts, 29, sampling=sampling)
    plain = answer(make_engine(target), request)
    drafted = answer(make_engine(target, ScriptedDrafter([plain], cycle(range(7)))), request)
    assert_same_answer(drafted, plain)
    assert drafted.stats.accepted == 21


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_second_question_decodes_and_encodes_nothing(zoo, monkeypatch, family):
    target, content = zoo.target(family), clip(71)
    engine = make_engine(target, prefix_caching=True)
    first = answer(engine, make_request(target, [Video(content), "What?"], 2))
    tower_calls = engine.statistics.tower_calls

    pretend_header(monkeypatch, 12)
    usual = VideoSampling(target.input_processor.videos.fps)
    request = make_request(target, [Video(content, usual), "Where?"], 4)
    second = answer(engine, request)
    assert engine.statistics.tower_calls == tower_calls == 3
    assert second.reused_prompt_tokens > first.prompt.images[0].positions[-1] - 16
    assert_same_answer(second, answer(make_engine(target), request))


def test_the_caches_tell_apart_what_has_the_same_tokens(zoo):
    target = zoo.target("qwen2_5_vl")
    frames, engine = frame_list(8).content, make_engine(target, prefix_caching=True)
    videos = [Video(frames), Video(frames, VideoSampling(2)), Video(frames[::-1])]
    answers = [answer(engine, make_request(target, [video, "What?"], 1)) for video in videos]
    assert len({tuple(each.prompt.tokens) for each in answers}) == 1
    assert [each.reused_prompt_tokens for each in answers] == [0, 0, 0]
    assert len({tuple(each.logits[0].tolist()) for each in answers}) == 3

    gif = clip(0, frames=4, container="gif")
    assert [each.image.is_video for each in encode(target, gif, Video(gif)).images] == [False, True]


@pytest.mark.interpreted
def test_a_batch_takes_part_of_a_video_beside_an_image(zoo, monkeypatch):
    monkeypatch.setattr(encoder_batches, "MAX_TILES", 2)
    prompts = []
    for target in (zoo.target("qwen2_5_vl"), cuda_target(zoo, "qwen2_5_vl", "cpu")):
        prompts.append(encode(target, picture(2, (9, 9)), frame_list(5, (30, 70)), picture(1)))
        encode_images(target, prompts[-1])
    for expected, placed in zip(*(prompt.images for prompt in prompts), strict=True):
        difference = placed.image.features - expected.image.features
        assert difference.norm() < 5e-6 * expected.image.features.norm()


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_one_frame_is_a_video(zoo, monkeypatch, family):
    target = zoo.target(family)
    (placed,) = encode(target, frame_list(1)).images
    assert len(placed.image.tiles) == 1
    assert len(answer(make_engine(target), make_request(target, [frame_list(1)], 2)).answer) == 2

    frames = 1 if family == "smolvlm" else 2  # the Qwen models see it twice
    pretend_header(monkeypatch, frames=1)
    assert frames_read(target) == frames
    pretend_header(monkeypatch, frames=300)
    assert frames_read(target, VideoSampling(max_frames=1)) == frames


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_a_minute_of_full_hd_fits_with_the_published_settings(zoo, tmp_path, monkeypatch, family):
    folder = shutil.copytree(zoo.folder(family), tmp_path / "model")
    (folder / "video_preprocessor_config.json").unlink()
    edit_json(folder / "preprocessor_config.json", min_pixels=3136, max_pixels=12_845_056)
    text = zoo.target(family).config.text_config.to_dict() | {"max_position_embeddings": 32_768}
    edit_json(folder / "config.json", text_config=text)
    pretend_header(monkeypatch, frames=1800)
    assert frames_read(opened(folder)) == 120


def test_the_flags_set_the_sampling_and_bound_a_request(zoo, monkeypatch):
    target = opened(zoo.folder("qwen2_vl"), video_fps=1, video_max_frames=12, max_image_edge=56)
    assert encode(target, frame_list(2, (300, 200))).images[0].image.grid == (2, 3)
    assert encode(target, frame_list(2, (300, 300))).images[0].image.grid == (2, 2)
    with pytest.raises(RequestError, match="its 13 frames exceed the limit of 12"):
        encode(target, frame_list(13, (8, 8)))
    pretend_header(monkeypatch, frames=300)
    assert frames_read(target) == 10
    assert frames_read(target, VideoSampling(fps=1e308)) == 12
    assert frames_read(target, VideoSampling(max_frames=6)) == 6
    with pytest.raises(RequestError, match=r"at most 14 frames.*1 to 12 \(--video-max-frames\)"):
        encode(target, Video(b"a clip", VideoSampling(max_frames=14)))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"video_fps": 2}, "--video-fps does not apply .* takes no video"),
        ("idefics3", {"video_max_frames": 8}, "--video-max-frames does not apply"),
        ("smolvlm", {"video_fps": math.nan}, "must be a positive number"),
        ("smolvlm", {"video_max_frames": 5000}, "must be 1 to 4096"),
    ],
)
def test_bad_flags_are_refused(zoo, family, options, message):
    with pytest.raises(SetupError, match=message):
        opened(zoo.folder(family), **options)


def test_unusable_video_settings_leave_pictures_served(zoo, tmp_path, caplog):
    folder = shutil.copytree(zoo.folder("qwen2_vl"), tmp_path / "model")
    edit_json(folder / "video_preprocessor_config.json", image_mean=[0, 0, 0])
    target = opened(folder)
    assert "image_mean differs" in caplog.text
    assert encode(target, picture(0)).images and not target.input_processor.takes_videos
    with pytest.raises(SetupError, match="the video settings cannot be used: image_mean"):
        opened(folder, video_fps=1)


@pytest.mark.parametrize("family", ["llama", "idefics3", "gemma3"])
def test_other_models_refuse_a_video(zoo, family):
    target = zoo.target(family)
    assert not target.input_processor.takes_videos
    with pytest.raises(RequestError, match="takes no video"):
        encode(target, frame_list(2))
    with pytest.raises(RequestError, match="takes no video"):
        make_request(target, [frame_list(2), "?"])


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_the_header_gives_the_exact_number_of_tokens(zoo, family):
    target, video = zoo.target(family), frame_list(4, (50, 80))
    tokens = len(encode(target, video).tokens)
    target.input_processor.image_cache.clear()
    with pytest.raises(RequestError, match=f"video 1 .* take {tokens} tokens.* for {tokens - 1};"):
        encode(target, video, max_tokens=tokens - 1)
    assert encode(target, video, max_tokens=tokens).images


def test_what_is_too_large_is_refused_before_it_is_decoded(zoo, monkeypatch):
    target = zoo.target("qwen2_5_vl")
    for header, message in [
        ({"frames": 108_000}, "its 768 frames of .* tokens, and the prompt has room for 512"),
        ({"frames": 4, "fps": 1e-30}, "it lasts beyond the model's 512 positions in time"),
        ({"frames": 4, "size": (2, 900)}, "aspect ratio"),
    ]:
        pretend_header(monkeypatch, **header)
        with pytest.raises(RequestError, match=f"video 1 cannot be used: .*{message}"):
            encode(target, Video(b"a clip"))
    pretend_header(monkeypatch, frames=300)
    monkeypatch.setattr(video_preparer, "MAX_TILE_BYTES", 1 << 16)
    with pytest.raises(RequestError, match="MiB; sample fewer frames"):
        encode(target, Video(b"a clip"))


def test_bad_requests_are_refused(zoo):
    target, slow = zoo.target("qwen2_5_vl"), frame_list(4, fps=0.02)
    for parts, message in [
        ([Video(b"a clip")] * (MAX_VIDEOS + 1), "the limit of 8 videos"),
        ([picture(0), frame_list(2), Video((b"text",))], "video 2 cannot be used: frame 1"),
        ([Video(b"a clip", VideoSampling(fps=0))], "not a positive number"),
        ([Video(b"a clip", VideoSampling(max_frames=0))], "must be 1 to 768"),
        ([slow, slow], "the videos last beyond"),
    ]:
        with pytest.raises(RequestError, match=message):
            encode(target, *parts)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "smolvlm"])
def test_a_typed_marker_stays_text(zoo, family):
    target, video = zoo.target(family), frame_list(2)
    processor = target.input_processor.videos.processor
    typed = f"{processor.marker} and {processor.placeholder}"
    prompt = make_request(target, [typed, video, typed]).prompt
    assert prompt.tokens.count(processor.placeholder_id) == len(prompt.images[0].positions)
    assert target.tokenizer.decode(prompt.tokens).count(typed) == 2
    assert processor.placeholder_id not in make_request(target, [typed]).prompt.tokens


def test_token_ids_cannot_hold_a_video_placeholder(zoo):
    with pytest.raises(RequestError, match=r"is the video placeholder <\|video_pad\|>"):
        zoo.target("qwen3_vl").input_processor.from_token_ids([30, TOKEN["<|video_pad|>"]])


def test_truncate_cannot_cut_through_a_video(zoo):
    target, parts = zoo.target("qwen3_vl"), (picture(0), frame_list(4), picture(1), "?")
    whole = encode(target, *parts)
    video, length = whole.images[1].positions, len(whole.tokens)
    with pytest.raises(RequestError, match="would cut through video 1"):
        encode(target, *parts, truncate=length - video[len(video) // 2])  # between its tiles
    assert len(encode(target, *parts, truncate=length - video[0]).images) == 2
    assert len(encode(target, *parts, truncate=length - video[-1] - 1).images) == 1


def test_a_template_that_drops_videos_is_named(zoo):
    target = zoo.target("qwen2_vl")
    source = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    template = ChatTemplate(
        target.tokenizer, source, "<image>", target.input_processor.videos.processor
    )
    with pytest.raises(TemplateError, match="placed 0 of the 1 videos"):
        template.render([Message("user", [SimpleNamespace(is_video=True), "?"])])
