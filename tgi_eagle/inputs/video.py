"""A video as a request gives it, before anything is decoded."""

import hashlib
from dataclasses import dataclass, field

MAX_VIDEO_BYTES = 256 << 20


@dataclass(frozen=True)
class VideoSampling:
    """Which frames a model sees. What is None is left to the checkpoint's video processor."""

    fps: float | None = None
    max_frames: int | None = None


@dataclass(frozen=True)
class Video:
    # A file, or the files of frames that are already sampled, at `sampling.fps` or 1 a second.
    content: bytes | tuple[bytes, ...] = field(repr=False)
    sampling: VideoSampling = VideoSampling()


def content_hash(medium: bytes | Video) -> str:
    """Of a picture's or a video's files."""
    content = medium.content if isinstance(medium, Video) else medium
    if isinstance(content, tuple):
        content = b"".join(hashlib.sha256(frame).digest() for frame in content)
    return hashlib.sha256(content).hexdigest()
