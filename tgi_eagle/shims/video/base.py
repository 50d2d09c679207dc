"""What the video processors share: the checkpoint's settings, and the resizing of a frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tgi_eagle.inputs.video_processor import Size, VideoPlan, VideoProcessor

# By Pillow's number for each filter. Before torch 2.12, transformers too uses bicubic for Lanczos.
_MODES = {1: "lanczos" if torch.__version__ >= "2.12" else "bicubic", 2: "bilinear", 3: "bicubic"}
_NORMALIZATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


@dataclass(frozen=True)
class VideoLoader:
    """What a family's video processor is built from."""

    settings: Mapping[str, Any]  # those that the checkpoint has for it, without nulls
    image_processor: Any  # transformers'
    config: Any  # transformers' config for the whole model
    tokenizer: Any
    max_image_edge: int | None


class BaseVideoProcessor(VideoProcessor):
    def __init__(self, loader: VideoLoader, defaults: Mapping[str, Any]) -> None:
        """`defaults` are for the settings that a checkpoint may leave out."""
        self._settings = settings = {"do_resize": True, **defaults, **loader.settings}
        for name in _NORMALIZATION:  # the tower normalises all tiles alike
            of_images = getattr(loader.image_processor, name)
            if not np.allclose(settings.get(name, of_images), of_images):
                raise ValueError(f"{name} differs from the image processor's")
        if settings["resample"] not in _MODES:
            raise ValueError(f"resample {settings['resample']} is not supported")
        self._mode = _MODES[settings["resample"]]

    def resize(self, frame: Image.Image, plan: VideoPlan) -> Tensor:
        return resize_frame(frame, plan.sizes, self._mode)

    def _set_sampling(self, fps: Any, max_frames: Any) -> None:
        self.fps, self.max_frames = float(fps), int(max_frames)
        if not (self.fps > 0 and self.max_frames > 0):
            raise ValueError(f"{max_frames} frames at {fps} a second cannot be sampled")


def resize_frame(frame: Image.Image, sizes: tuple[Size, ...], mode: str) -> Tensor:
    """uint8, `[channels, height, width]`. Pillow would round otherwise than torchvision."""
    pixels = torch.from_numpy(np.array(frame))[None].permute(0, 3, 1, 2)
    for size in sizes:
        if size != pixels.shape[2:]:
            pixels = functional.interpolate(pixels, size, mode=mode, antialias=True)
    return pixels[0]


def size_within_edge(size: Size, max_edge: int | None) -> Size:
    """Scaled down, if need be, so that neither side exceeds `max_edge`."""
    if max_edge is None or max(size) <= max_edge:
        return size
    height, width = (math.ceil(side * max_edge / max(size)) for side in size)
    return height, width
