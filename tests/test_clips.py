import io
import random
import socket
import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps
from transformers.video_utils import read_video_pyav

from tests.support.checkpoints import encoded, picture
from tests.support.videos import clip, encoded_video, moving_frames
from tgi_eagle.core.cancellation import RequestCancelledError, cancellable
from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.clips import clip as clip_module
from tgi_eagle.inputs.clips import open_clip, worker
from tgi_eagle.inputs.video import MAX_VIDEO_BYTES, Video, VideoSampling


def read(content, indices=None):
    with open_clip(Video(content)) as opened:
        frames = opened.read(range(opened.frames) if indices is None else indices)
        return opened, np.stack([np.asarray(frame) for frame in frames])


def every_frame(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def decoders():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and worker.__file__ in c.cmdline()]


def test_the_count_rate_and_frames_are_those_that_transformers_reads():
    data, indices = clip(0, frames=40, size=(98, 62), fps=Fraction(30000, 1001)), [0, 7, 22, 39]
    expected, metadata = read_video_pyav(io.BytesIO(data), lambda metadata: indices)
    opened, frames = read(data, indices)
    assert (opened.frames, opened.fps) == (metadata.total_num_frames, metadata.fps)
    assert (opened.width, opened.height) == (98, 62) and np.array_equal(frames, expected)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1"}),
        ("mov", "libx265", {"x265-params": "keyint=8:log-level=none"}),
        ("mov", "prores", {}),
        ("mov", "mjpeg", {}),
        ("mp4", "libsvtav1", {"g": "8"}),
        ("webm", "libvpx-vp9", {"g": "8"}),
        ("webm", "libvpx", {"g": "8"}),
        ("matroska", "mpeg4", {"g": "8"}),
        ("gif", None, {}),
    ],
)
def test_skipping_packets_gives_the_frames_of_a_whole_decoding(container, codec, options):
    data = clip(1, frames=42, fps=10, container=container, codec=codec, options=options)
    indices = [2, 2, 15, 16, 31, 41]
    opened, frames = read(data, indices)
    assert (opened.frames, opened.fps) == (42, 10)
    assert np.array_equal(frames, every_frame(data)[indices])


@pytest.mark.parametrize("container", ["mp4", "webm", "gif"])
def test_at_a_variable_rate_a_frame_is_the_one_shown_at_its_time(container):
    times = [0, *range(4000, 4900, 100)]  # a still, then a burst
    data = encoded_video(moving_frames(2, 10), 10, container, milliseconds=times)
    opened, frames = read(data)
    assert opened.fps == pytest.approx(10 / 4.9, rel=0.03)
    whole = every_frame(data)
    assert (frames[:9] == whole[0]).all() and np.array_equal(frames[9], whole[5])


def test_frames_that_trimming_has_hidden_are_not_counted():
    data = encoded_video(moving_frames(3, 12), 10, milliseconds=list(range(-300, 900, 100)))
    opened, frames = read(data)
    assert opened.frames == 9 and np.array_equal(frames, every_frame(data))


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda frame: frame.rotate(-90, expand=True)),  # a phone held upright
        ((0, -1, 1, 0), lambda frame: frame.rotate(90, expand=True)),
        ((-1, 0, 0, -1), lambda frame: frame.rotate(180)),
        ((-1, 0, 0, 1), ImageOps.mirror),
        ((0, 1, 1, 0), lambda frame: ImageOps.mirror(frame.rotate(-90, expand=True))),
    ],
)
def test_a_clip_is_turned_upright(matrix, upright):
    data = bytearray(clip(4, frames=2, container="mov"))
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    expected = upright(Image.fromarray(every_frame(data)[1]))
    opened, frames = read(bytes(data), [1])
    assert (opened.width, opened.height) == expected.size and np.array_equal(frames[0], expected)


def test_a_transparent_gif_lies_over_white():
    frames = [Image.new("RGBA", (8, 8), (0, 0, 0, 0)) for _ in range(2)]
    frames[1].putpixel((0, 0), (255, 0, 0, 255))
    _, pixels = read(encoded_video(frames, container="gif"))
    assert (pixels[0] == 255).all() and pixels[1, 0, 0].tolist() == [255, 0, 0]


def test_a_list_of_frames_is_taken_as_it_is():
    frames = moving_frames(5, 3)
    with open_clip(Video(tuple(map(encoded, frames)), VideoSampling(fps=2))) as opened:
        assert (opened.frames, opened.fps, opened.is_sampled) == (3, 2, True)
        assert list(map(Image.Image.tobytes, opened.read([0, 2]))) == [
            frames[0].tobytes(),
            frames[2].tobytes(),
        ]


def sound_alone():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def cut(data):
    return data[: len(data) * 3 // 4]


def huge_gif():
    data = bytearray(clip(0, frames=2, container="gif"))
    struct.pack_into("<2H", data, 6, 9000, 9000)
    return bytes(data)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: bytes(MAX_VIDEO_BYTES + 1), "limit of 256 MiB"),
        (lambda: b"<html>Not found</html>", "not MP4, MOV, WebM"),
        (lambda: picture(0), "not MP4, MOV, WebM"),
        (lambda: picture(0, kind="AVIF"), "it is a picture"),
        (sound_alone, "no video track"),
        (lambda: clip(0, container="matroska", codec="ffv1"), "ffv1, is not supported"),
        (lambda: cut(clip(0)), "damaged"),
        (lambda: cut(clip(0, 40, muxer={"movflags": "empty_moov"})), "cut short"),
        (lambda: cut(clip(0, 40, container="webm")), "cut short"),
        (huge_gif, "limit of 36,000,000 pixels"),
        (lambda: (picture(0), b"text"), "frame 2: it is not one of JPEG"),
        (lambda: (picture(0), picture(0, (9, 9))), "frame 2 is 9 x 9, and the first is 90 x 60"),
    ],
)
def test_a_bad_video_is_refused_with_its_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        read(make())
    assert not decoders()


def test_damage_anywhere_gives_frames_or_a_refusal():
    files = [clip(6, container=container) for container in ("mp4", "webm", "gif")]
    generator, refused = random.Random(0), 0
    for data in files * 150:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[generator.randrange(len(data))] = generator.randrange(256)
        try:
            video = worker.VideoFile(bytes(damaged))
            assert len(list(video.read(list(range(video.frames))))) == video.frames
        except (worker.RefusalError, av.FFmpegError):
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_FRAMES", "limit of 8 frames"), ("MAX_DECODED_PIXELS", "need 1 to")]
)
def test_too_much_work_is_refused_before_it_is_done(monkeypatch, limit, cause):
    monkeypatch.setattr(worker, limit, 8)
    with pytest.raises(worker.RefusalError, match=cause):
        worker.VideoFile(clip(0))


def test_a_playlist_opens_no_file_and_no_address(tmp_path):
    (path := tmp_path / "private.mp4").write_bytes(clip(0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp4"
        for playlist in (
            f"ffconcat version 1.0\nfile '{path}'\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(RequestError, match="not MP4"):
                read(playlist.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_decoders_process_can_open_nothing():
    program = f"""
import runpy, socket
runpy.run_path({worker.__file__!r})["confine"](60)
for attempt in (socket.socket, lambda: open({__file__!r})):
    try:
        attempt()
    except OSError as error:
        print(error.strerror)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["Too many open files"] * 2


def test_a_decoder_that_dies_stalls_or_is_unwanted_fails_its_own_clip(monkeypatch):
    video = Video(clip(0))
    with open_clip(video) as other:
        (bystander,) = decoders()
        with open_clip(video) as opened, pytest.raises(RequestError, match="crashed"):
            (set(decoders()) - {bystander}).pop().kill()
            next(opened.read([0]))
        with cancellable(lambda: False), pytest.raises(RequestCancelledError):
            read(video.content)
        monkeypatch.setattr(clip_module, "MAX_DECODING_SECONDS", 0.001)
        with pytest.raises(RequestError, match=r"more than the limit of 0\.001 s"):
            read(video.content)
        assert decoders() == [bystander] and len(list(other.read([0, 11]))) == 2
