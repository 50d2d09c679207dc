"""Qwen3-VL's videos: each pair of frames is placed as an image, after its time in words."""

from fractions import Fraction

import numpy as np
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tgi_eagle.inputs.video_processor import ClipHeader, Size, VideoPlan
from tgi_eagle.shims.video.base import VideoLoader
from tgi_eagle.shims.video.qwen import QwenVideo

_DEFAULTS = {
    "patch_size": 16,
    "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},
    "cap_pixels_per_frame": False,
    "max_video_tokens": 768,  # of a tile, despite its name
}


class Qwen3Video(QwenVideo):
    def __init__(self, loader: VideoLoader) -> None:
        super().__init__(loader, _DEFAULTS)
        size = self._settings["size"]
        self._min_pixels = int(size["shortest_edge"])  # of all frames together
        self._max_pixels = int(size["longest_edge"])
        self._frame_pixels = int(self._settings["max_video_tokens"] * self._cell**2)

    def sample(self, clip: ClipHeader, fps: float, max_frames: int) -> list[int]:
        places = np.linspace(0, clip.frames - 1, self._count_frames(clip, fps, max_frames))
        indices: list[int] = places.round().astype(int).tolist()
        return indices

    def plan(self, clip: ClipHeader, indices: list[int]) -> VideoPlan:
        sizes, grid = self._sizes_and_grid(clip, len(indices))
        seconds = [index / clip.fps for index in self.fill_tiles(indices)]
        step = self.tile_frames
        outline = "".join(
            f"<{(first + last) / 2:.1f} seconds>{self.marker}"
            for first, last in zip(seconds[::step], seconds[step - 1 :: step], strict=True)
        )
        return VideoPlan(outline, grid[0] * grid[1], sizes, grid)

    def _frame_size(self, size: Size, frames: int) -> Size:
        frames = max(frames, self.tile_frames)  # transformers refuses a single frame
        max_pixels = self._max_pixels
        if self._settings["cap_pixels_per_frame"]:
            share = min(self._frame_pixels, max_pixels // frames)
            max_pixels = max(share, int(self._min_pixels * 1.05)) * frames
        height, width = size
        if min(size) < self._cell:
            scale = self._cell / min(size)
            height, width = int(height * scale), int(width * scale)
        # An image's rule, with a frame's exact share of the bounds.
        filled = frames + -frames % self.tile_frames
        fewest, most = Fraction(self._min_pixels, filled), Fraction(max_pixels, filled)
        height, width = smart_resize(height, width, self._cell, fewest, most)  # type: ignore[arg-type]
        return height, width
