"""Videos as transformers samples and resizes them, which needs torchvision. We only decode them."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.import_utils import is_torchvision_available
from transformers.video_utils import VideoMetadata

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.inputs.clips import open_clip
from tgi_eagle.inputs.video import Video, VideoSampling
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.vision import read_video_settings
from tgi_eagle.shims.video.base import resize_frame, size_within_edge
from tgi_eagle.shims.video.qwen2_vl import default_budget

# By `model_type`.
_CLASSES = {
    "qwen2_vl": "Qwen2VLVideoProcessor",
    "qwen2_5_vl": "Qwen2VLVideoProcessor",
    "qwen3_vl": "Qwen3VLVideoProcessor",
    "smolvlm": "SmolVLMVideoProcessor",
}
_QWEN_FPS = 2


class BaselineVideos:
    def __init__(
        self, checkpoint: Checkpoint, config: Any, flags: VideoSampling, max_image_edge: int | None
    ) -> None:
        if config.model_type not in _CLASSES:
            raise RequestError("this model takes no video")
        if not is_torchvision_available():
            raise RequestError("transformers needs `pip install torchvision` for a video")
        name = _CLASSES[config.model_type]
        self.processor = getattr(transformers, name).from_pretrained(checkpoint.folder)
        if name == "Qwen2VLVideoProcessor":
            settings = read_video_settings(checkpoint)
            for setting, value in default_budget(config).items():
                setattr(self.processor, setting, settings.get(setting, value))
        is_smolvlm = config.model_type == "smolvlm"
        self._edge = None if is_smolvlm else max_image_edge
        self._most = "num_frames" if is_smolvlm else "max_frames"  # the processor's name for it
        self._max_frames = flags.max_frames or getattr(self.processor, self._most)
        self._fps = flags.fps or self.processor.fps
        if self._fps is None and self.processor.num_frames is None:
            self._fps = _QWEN_FPS

    def sample(self, video: Video) -> tuple[Tensor, VideoMetadata]:
        """The frames, `[frames, channels, height, width]`, and where in the clip they are."""
        with open_clip(video) as clip:
            metadata = VideoMetadata(clip.frames, clip.fps, duration=clip.frames / clip.fps)
            indices = list(range(clip.frames))
            if not clip.is_sampled:
                indices = self._indices(metadata, video.sampling)
            metadata.frames_indices = indices
            sizes = (size_within_edge((clip.height, clip.width), self._edge),)
            frames = [resize_frame(frame, sizes, "bicubic") for frame in clip.read(indices)]
        return torch.stack(frames), metadata

    def _indices(self, metadata: VideoMetadata, sampling: VideoSampling) -> list[int]:
        # Not every processor takes this as an argument.
        setattr(self.processor, self._most, sampling.max_frames or self._max_frames)
        fps = sampling.fps or self._fps
        rate: Mapping[str, Any] = {"fps": fps} if fps else {"num_frames": self.processor.num_frames}
        try:
            indices: list[int] = self.processor.sample_frames(metadata, **rate).tolist()
        except (ArithmeticError, ValueError) as error:
            raise RequestError(f"transformers cannot sample a video: {one_line(error)}") from error
        return [index for index in indices if index < metadata.total_num_frames]
