"""Converts between a prompt's parts and generate.v3's input chunks."""

from collections.abc import Sequence

from google.protobuf.message import DecodeError

from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.video import Video, VideoSampling
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import MAX_VIDEO_FPS, VIDEO_MIMETYPE

Part = str | bytes | Video


def read_parts(content: v3.Input) -> list[Part]:
    return [_read_part(chunk) for chunk in content.chunks]


def write_without_videos(parts: Sequence[Part]) -> v3.Input:
    """A video keeps only its place, since the router still has its bytes."""
    content = v3.Input()
    for part in parts:
        if isinstance(part, str):
            content.chunks.add(text=part)
        elif isinstance(part, bytes):
            content.chunks.add(image=v3.Image(data=part))
        else:
            content.chunks.add(image=v3.Image(mimetype=VIDEO_MIMETYPE))
    return content


def has_videos(content: v3.Input) -> bool:
    return any(chunk.image.mimetype == VIDEO_MIMETYPE for chunk in content.chunks)


def _read_part(chunk: v3.InputChunk) -> Part:
    if not chunk.HasField("image"):
        return chunk.text
    if chunk.image.mimetype != VIDEO_MIMETYPE:
        return chunk.image.data
    try:
        video = eagle.Video.FromString(chunk.image.data)
    except DecodeError as error:
        raise RequestError(f"a chunk of the type {VIDEO_MIMETYPE} is not a Video") from error
    if not 0 <= video.fps <= MAX_VIDEO_FPS:
        raise RequestError(f"a video's `fps` must be above 0 and at most {MAX_VIDEO_FPS:g}")
    sampling = VideoSampling(video.fps or None, video.max_frames or None)
    return Video(tuple(video.frames) or video.file, sampling)
