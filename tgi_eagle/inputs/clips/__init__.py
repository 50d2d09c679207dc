"""Turns a video's bytes into upright RGB frames."""

from collections.abc import Iterator
from contextlib import contextmanager

from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.clips.clip import Clip, FrameList
from tgi_eagle.inputs.clips.decoder import decoded_clip
from tgi_eagle.inputs.video import MAX_VIDEO_BYTES, Video

__all__ = ["Clip", "open_clip"]


@contextmanager
def open_clip(video: Video) -> Iterator[Clip]:
    """A RequestError's message goes on from "the video cannot be used: "."""
    content = video.content
    size = len(content) if isinstance(content, bytes) else sum(map(len, content))
    if size > MAX_VIDEO_BYTES:
        raise RequestError(f"it is larger than the limit of {MAX_VIDEO_BYTES >> 20} MiB")
    if not size:
        raise RequestError("it is empty")
    if isinstance(content, bytes):
        with decoded_clip(content) as clip:
            yield clip
    else:
        yield FrameList(content, video.sampling.fps or 1.0)
