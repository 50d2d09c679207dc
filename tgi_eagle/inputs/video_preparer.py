"""Turns a video into tiles: samples it, checks what it will cost, and only then decodes it."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.cancellation import raise_if_cancelled
from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.clips import Clip, open_clip
from tgi_eagle.inputs.prompt import ImageItem
from tgi_eagle.inputs.video import Video, VideoSampling, content_hash
from tgi_eagle.inputs.video_processor import VideoPlan, VideoProcessor

MAX_FRAMES = 4096  # whatever the flags and the checkpoint say
MAX_TILE_BYTES = 1 << 30  # of one video

_FEWER = "sample fewer frames"


class VideoPreparer:
    """Safe across threads."""

    def __init__(
        self,
        processor: VideoProcessor,
        flags: VideoSampling,
        tokenizer: Any,
        context: int,
    ) -> None:
        self.processor = processor
        self.fps = flags.fps or processor.fps
        self.max_frames = flags.max_frames or min(processor.max_frames, MAX_FRAMES)
        self._tokenizer = tokenizer
        self._context = context

    def resolve(self, video: Video) -> Video:
        """With the server's sampling wherever the request has none."""
        fps, max_frames = video.sampling.fps, video.sampling.max_frames
        if fps is not None and not 0 < fps < math.inf:
            raise RequestError(f"its rate of {fps} frames a second is not a positive number")
        if max_frames is not None and not 1 <= max_frames <= self.max_frames:
            raise RequestError(
                f"it asks for at most {max_frames} frames, "
                f"which must be 1 to {self.max_frames} (--video-max-frames)"
            )
        if fps is None:  # a list of frames has been sampled, and not by us
            fps = self.fps if isinstance(video.content, bytes) else 1.0
        return replace(video, sampling=VideoSampling(float(fps), max_frames or self.max_frames))

    def prepare(self, video: Video, max_tokens: int) -> ImageItem:
        """Of a video that `resolve` has returned."""
        processor = self.processor
        with open_clip(video) as clip:
            indices = self._sample(clip, video.sampling)
            plan = processor.plan(clip, indices)
            indices = processor.fill_tiles(indices)
            self._check_cost(plan, len(indices), max_tokens)
            tiles = self._read_tiles(clip, indices, plan)
        placeholder = processor.placeholder
        text = plan.outline.replace(placeholder, placeholder * plan.tile_placeholders)
        return ImageItem(text, tiles, plan.grid, is_video=True, times=plan.times)

    def _sample(self, clip: Clip, sampling: VideoSampling) -> list[int]:
        assert sampling.fps is not None and sampling.max_frames is not None
        if not clip.is_sampled:
            return self.processor.sample(clip, sampling.fps, sampling.max_frames)
        if clip.frames > sampling.max_frames:
            raise RequestError(
                f"its {clip.frames} frames exceed the limit of {sampling.max_frames}"
            )
        return list(range(clip.frames))

    def _check_cost(self, plan: VideoPlan, frames: int, max_tokens: int) -> None:
        height, width = plan.sizes[-1]
        what = f"its {frames} frames of {width} x {height}"
        tiles = frames // self.processor.tile_frames
        outline = self._tokenizer.encode(plan.outline, add_special_tokens=False, verbose=False)
        tokens = len(outline) + tiles * (plan.tile_placeholders - 1)
        if tokens > max_tokens:
            raise RequestError(
                f"{what} take {tokens} tokens, and the prompt has room for {max_tokens}; {_FEWER}"
            )
        if 3 * frames * height * width > MAX_TILE_BYTES:
            raise RequestError(f"{what} exceed the limit of {MAX_TILE_BYTES >> 20} MiB; {_FEWER}")
        if plan.times and not 0 <= plan.times[-1] < self._context:
            raise RequestError(f"it lasts beyond the model's {self._context} positions in time")

    def _read_tiles(self, clip: Clip, indices: list[int], plan: VideoPlan) -> list[Tensor]:
        """Only one frame at a time has its full size."""
        processor = self.processor
        tiles: list[Tensor] = []
        frames: list[Tensor] = []
        for frame in clip.read(indices):
            raise_if_cancelled()
            frames.append(processor.resize(frame, plan))
            if len(frames) == processor.tile_frames:
                tiles.append(processor.tile(torch.stack(frames)))
                frames = []
        return tiles


def video_digest(video: Video) -> bytes:
    """Of its content and sampling. It is longer than any image's: a GIF can be either."""
    is_file = isinstance(video.content, bytes)
    identity = repr((is_file, video.sampling, content_hash(video)))
    return b"video" + hashlib.sha256(identity.encode()).digest()
