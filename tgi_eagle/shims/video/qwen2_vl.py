"""Qwen2-VL's and Qwen2.5-VL's videos: one run of placeholders, along M-RoPE's time axis."""

from typing import Any

import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tgi_eagle.inputs.video_processor import ClipHeader, Size, VideoPlan
from tgi_eagle.shims.video.base import VideoLoader
from tgi_eagle.shims.video.qwen import QwenVideo

# Left to itself, transformers takes every frame, at up to an image's size, and a few seconds fill
# the context. So we sample as the models' makers do, and frames shrink to fit this budget.
_MAX_VIDEO_TOKENS = 24_576

_SIZE = {"shortest_edge": 128 * 28 * 28, "longest_edge": 768 * 28 * 28}


def default_budget(config: Any) -> dict[str, Any]:
    """In the settings of transformers' video processor."""
    context = config.get_text_config().max_position_embeddings
    return {"cap_pixels_per_frame": True, "max_video_tokens": min(_MAX_VIDEO_TOKENS, context)}


class Qwen2Video(QwenVideo):
    def __init__(self, loader: VideoLoader) -> None:
        super().__init__(loader, {"patch_size": 14, "size": _SIZE, **default_budget(loader.config)})
        settings, size = self._settings, self._settings["size"]
        self._min_pixels = int(settings.get("min_pixels") or size["shortest_edge"])  # of a frame
        self._max_pixels = int(settings.get("max_pixels") or size["longest_edge"])
        self._video_pixels = int(settings["max_video_tokens"] * self._cell * self._cell * 0.9)

    def sample(self, clip: ClipHeader, fps: float, max_frames: int) -> list[int]:
        count = self._count_frames(clip, fps, max_frames)
        if count > self.tile_frames:
            count -= count % self.tile_frames
        # The step's rounding can add an index past the end.
        indices: list[int] = torch.arange(0, clip.frames, clip.frames / count).int().tolist()
        return indices[:count]

    def plan(self, clip: ClipHeader, indices: list[int]) -> VideoPlan:
        sizes, grid = self._sizes_and_grid(clip, len(indices))
        tiles = len(self.fill_tiles(indices)) // self.tile_frames
        outline = self._start + self.placeholder * tiles + self._end
        times = self._times(tiles, sampled_fps=len(indices) / clip.frames * clip.fps)
        return VideoPlan(outline, grid[0] * grid[1], sizes, grid, times)

    def _times(self, tiles: int, sampled_fps: float) -> tuple[int, ...]:
        return tuple(range(tiles))

    def _frame_size(self, size: Size, frames: int) -> Size:
        max_pixels = self._max_pixels
        if self._settings["cap_pixels_per_frame"]:
            share = self._video_pixels * self.tile_frames // frames
            max_pixels = max(min(max_pixels, share), int(self._min_pixels * 1.05))
        height, width = smart_resize(*size, self._cell, self._min_pixels, max_pixels)
        return height, width


class Qwen25Video(Qwen2Video):
    """Its time axis counts seconds, not tiles."""

    def __init__(self, loader: VideoLoader) -> None:
        super().__init__(loader)
        self._positions_a_second = loader.config.vision_config.tokens_per_second

    def _times(self, tiles: int, sampled_fps: float) -> tuple[int, ...]:
        # In float32, as in transformers, since the rounding decides on which side a time falls.
        interval = self._positions_a_second * torch.tensor(self.tile_frames / sampled_fps)
        return tuple(map(int, (torch.arange(tiles) * interval).tolist()))
