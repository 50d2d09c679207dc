"""What the Qwen families' videos share: a tile is a pair of frames, cut into patches."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.inputs.video_processor import ClipHeader, Size
from tgi_eagle.shims.video.base import BaseVideoProcessor, VideoLoader, size_within_edge

_DEFAULTS = {
    "resample": 3,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "min_frames": 4,
    "max_frames": 768,
    "fps": 2,
}


class QwenVideo(BaseVideoProcessor):
    def __init__(self, loader: VideoLoader, defaults: Mapping[str, Any]) -> None:
        super().__init__(loader, {**_DEFAULTS, **defaults})
        settings, config, tower = self._settings, loader.config, loader.config.vision_config
        self.placeholder_id = config.video_token_id
        self._start, self.placeholder, self._end = loader.tokenizer.convert_ids_to_tokens(
            [config.vision_start_token_id, self.placeholder_id, config.vision_end_token_id]
        )
        if self.placeholder is None:
            raise ValueError(f"the tokenizer has no token for video_token_id {self.placeholder_id}")
        self.marker = self._start + self.placeholder + self._end

        if "num_frames" in settings and "fps" not in loader.settings:  # that many of any clip
            self._set_sampling(math.inf, settings["num_frames"])
        else:
            self._set_sampling(settings["fps"], settings["max_frames"])
        self._min_frames = int(settings["min_frames"])

        shape = tower.temporal_patch_size, tower.patch_size, tower.spatial_merge_size
        if shape != (
            settings["temporal_patch_size"],
            settings["patch_size"],
            settings["merge_size"],
        ):
            raise ValueError("the size of a patch differs from the tower's")
        self.tile_frames, self._patch, self._merge = shape
        self._cell: int = self._patch * self._merge  # the pixels along a placeholder's side
        self._max_image_edge = loader.max_image_edge

    def tile(self, frames: Tensor) -> Tensor:
        """`[patches, pixels]`, cell by cell."""
        merge, patch = self._merge, self._patch
        count, channels, height, width = frames.shape
        rows, columns = height // self._cell, width // self._cell
        cut = frames.reshape(count, channels, rows, merge, patch, columns, merge, patch)
        # [row, column, row in the cell, column in the cell, channel, frame, y, x]
        return cut.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns * merge**2, -1)

    @abstractmethod
    def _frame_size(self, size: Size, frames: int) -> Size:
        """In whole cells, and within the checkpoint's bounds on pixels."""

    def _count_frames(self, clip: ClipHeader, fps: float, max_frames: int) -> int:
        wanted = max(clip.frames / clip.fps * fps, self._min_frames)
        return max(1, int(min(wanted, max_frames, clip.frames)))

    def _sizes_and_grid(self, clip: ClipHeader, frames: int) -> tuple[tuple[Size, ...], Grid]:
        bounded = size_within_edge((clip.height, clip.width), self._max_image_edge)
        height, width = (
            self._frame_size(bounded, frames) if self._settings["do_resize"] else bounded
        )
        if height % self._cell or width % self._cell:
            raise ValueError(
                f"this checkpoint does not resize frames, so their sides of {width} x {height} "
                f"must be multiples of {self._cell}"
            )
        return (bounded, (height, width)), (height // self._cell, width // self._cell)
