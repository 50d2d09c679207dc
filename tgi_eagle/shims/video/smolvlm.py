"""SmolVLM2's videos: each frame is one tile, after a line that gives its time."""

from datetime import timedelta

import numpy as np
from torch import Tensor

from tgi_eagle.inputs.video_processor import ClipHeader, Size, VideoPlan
from tgi_eagle.shims.idefics3 import global_tile_text
from tgi_eagle.shims.video.base import BaseVideoProcessor, VideoLoader

_DEFAULTS = {
    "resample": 1,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "fps": 1,  # transformers has no default for these two; they are the published checkpoints'
    "num_frames": 64,
}
_MAX_EDGE = 4096
_SKIPPED_SECONDS = 1  # at each end of a long clip


class SmolVLMVideo(BaseVideoProcessor):
    def __init__(self, loader: VideoLoader) -> None:
        super().__init__(loader, _DEFAULTS)
        settings, config = self._settings, loader.config
        self.marker = getattr(loader.tokenizer, "video_token", "<video>")
        self.placeholder_id = config.image_token_id
        self.placeholder = loader.tokenizer.convert_ids_to_tokens(self.placeholder_id)

        fps, max_frames, size = settings["fps"], settings["num_frames"], settings["size"]
        if sampling := settings.get("video_sampling"):
            fps, max_frames = sampling["fps"], sampling["max_frames"]
            size = loader.settings.get("size") or sampling["video_size"]
        self._set_sampling(fps, max_frames)
        self._edge: int = min(size["longest_edge"], _MAX_EDGE)

        tower = config.vision_config
        self._side: int = tower.image_size
        if settings["max_image_size"]["longest_edge"] != self._side or not settings["do_resize"]:
            raise ValueError(f"frames must be resized to the tower's {self._side} pixels")
        self._tile_placeholders = (self._side // tower.patch_size) ** 2 // config.scale_factor**2

    @property
    def chat_template(self) -> str:
        """The checkpoints' own drops videos, so transformers swaps in this one."""
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return DEFAULT_CHAT_TEMPLATE

    def sample(self, clip: ClipHeader, fps: float, max_frames: int) -> list[int]:
        duration = clip.frames / clip.fps
        count = max(1, round(min(fps * duration, max_frames)))
        first, last = 0, clip.frames - 1
        if duration - 2 * _SKIPPED_SECONDS > max_frames * fps:
            skipped = _SKIPPED_SECONDS * clip.fps
            inner = int(skipped), min(int(clip.frames - skipped), last)
            if inner[0] < inner[1]:
                first, last = inner
        return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))

    def plan(self, clip: ClipHeader, indices: list[int]) -> VideoPlan:
        from num2words import num2words

        duration = timedelta(seconds=int(clip.frames / clip.fps))
        outline = (
            f"You are provided the following series of {num2words(len(indices))} frames "
            f"from a {duration} [H:MM:SS] video.\n"
        )
        tile = global_tile_text(self.placeholder)
        for index in indices:
            minutes, seconds = divmod(int(index / clip.fps), 60)
            outline += f"\nFrame from {minutes:02}:{seconds:02}:{tile}"
        sizes = (self._first_size(clip), (self._side, self._side))
        return VideoPlan(outline + "\n\n", self._tile_placeholders, sizes)

    def tile(self, frames: Tensor) -> Tensor:
        return frames.contiguous()

    def _first_size(self, clip: ClipHeader) -> Size:
        """Before a frame is made square, its longer side is set, and the other made even."""
        ratio = clip.width / clip.height
        other = int(self._edge / ratio if ratio >= 1 else self._edge * ratio)
        other = max(other + other % 2, 1)
        return (other, self._edge) if ratio >= 1 else (self._edge, other)
