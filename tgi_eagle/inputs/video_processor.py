"""How a model family's videos become tiles and placeholder tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from PIL import Image
from torch import Tensor

from tgi_eagle.inputs.prompt import Grid

Size = tuple[int, int]  # height and width, in pixels


class ClipHeader(Protocol):
    """What is known of a clip before any frame is decoded."""

    @property
    def frames(self) -> int: ...
    @property
    def fps(self) -> float: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...


@dataclass(frozen=True)
class VideoPlan:
    """All that a clip will become, but for its pixels."""

    outline: str  # its text in the prompt, with one placeholder for each tile
    tile_placeholders: int
    sizes: tuple[Size, ...]  # a frame is resized to each in turn
    grid: Grid | None = None
    times: tuple[int, ...] = ()  # as in `ImageItem`


class VideoProcessor(ABC):
    """Does what the family's video processor in transformers does, which needs torchvision."""

    marker: str  # what the chat template writes for a video
    placeholder: str
    placeholder_id: int
    fps: float  # the checkpoint's sampling
    max_frames: int
    tile_frames: int = 1

    @property
    def chat_template(self) -> str | None:
        """For chats with a video, if it is not the checkpoint's."""
        return None

    @abstractmethod
    def sample(self, clip: ClipHeader, fps: float, max_frames: int) -> list[int]:
        """The indices of the frames that the model sees, ascending. There is at least one."""

    @abstractmethod
    def plan(self, clip: ClipHeader, indices: list[int]) -> VideoPlan: ...

    @abstractmethod
    def resize(self, frame: Image.Image, plan: VideoPlan) -> Tensor:
        """uint8, `[channels, height, width]`."""

    @abstractmethod
    def tile(self, frames: Tensor) -> Tensor:
        """`[tile_frames, channels, height, width]` to what the tower takes."""

    def fill_tiles(self, indices: list[int]) -> list[int]:
        """The last frame is repeated to fill its tile."""
        return indices + indices[-1:] * (-len(indices) % self.tile_frames)
