"""Where a row's video is, and how its part asks for it to be sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tgi_eagle.inputs.dataset.image_source import ImageSource, find_file
from tgi_eagle.inputs.video import Video, VideoSampling
from tgi_eagle.inputs.video_files import MAX_FPS, check_video_size, is_count, is_rate

_FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's, with commas between the frames
_EXACT_COUNT_KEYS = ("nframes", "num_frames")
# Qwen's and transformers'. Each would change what the model sees.
_UNSUPPORTED_KEYS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("video_start", "video_end", "min_frames", "sample_fps", "raw_fps", "video_metadata"),
)


class MissingVideoError(FileNotFoundError):
    pass


@dataclass(frozen=True)
class VideoSource:
    content: ImageSource | tuple[ImageSource, ...]  # its file, or those of its frames
    sampling: VideoSampling = field(default_factory=VideoSampling)

    @property
    def label(self) -> str:
        file = self.content.content if isinstance(self.content, ImageSource) else None
        return str(file) if isinstance(file, Path) else "a video"

    def read(self) -> Video:
        if isinstance(self.content, ImageSource):
            return Video(self.content.read(), self.sampling)
        return Video(tuple(frame.read() for frame in self.content), self.sampling)


def find_video(given: Any, folder: Path) -> ImageSource | tuple[ImageSource, ...]:
    """As `find_image`. A list holds pictures, which are the video's frames."""
    url = given.get("url") if isinstance(given, Mapping) else given
    if isinstance(url, str) and url.startswith(_FRAME_LIST):
        given = [_FRAME_LIST + frame for frame in url.removeprefix(_FRAME_LIST).split(",")]
    try:
        if isinstance(given, list) and given:
            return tuple(find_file(frame, folder, "frame") for frame in given)
        file = find_file(given, folder, "video")
    except FileNotFoundError as error:
        raise MissingVideoError(str(error)) from error
    if isinstance(file.content, Path):
        check_video_size(file.content)
    return file


def video_of(part: Mapping[str, Any]) -> Any:
    """Under the key of vLLM, Qwen or transformers. Parquet gives a part all of its column's."""
    given = (part.get(key) for key in ("video_url", "video", "path", "url"))
    return next((each for each in given if each is not None), None)


def read_sampling(part: Mapping[str, Any], lists_frames: bool) -> VideoSampling:
    if isinstance(nested := part.get("video_url"), Mapping):
        part = {**part, **{key: value for key, value in nested.items() if value is not None}}
    for key in _UNSUPPORTED_KEYS:
        if part.get(key) is not None:
            raise ValueError(f'a video\'s "{key}" is not supported')
    fps = part.get("fps")
    if fps is not None and not is_rate(fps):
        raise ValueError(f'a video\'s "fps" must be a number above 0 and at most {MAX_FPS:g}')
    counts = {k: part[k] for k in (*_EXACT_COUNT_KEYS, "max_frames") if part.get(k) is not None}
    for key, count in counts.items():
        if not is_count(count):
            raise ValueError(f'a video\'s "{key}" must be a whole number above 0')
    if counts.keys() & _EXACT_COUNT_KEYS and fps is None and not lists_frames:
        fps = MAX_FPS  # so that the count alone decides, however short the video
    return VideoSampling(fps and float(fps), min(map(int, counts.values()), default=None))
