"""A video as a request gives it, before anything is decoded."""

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
