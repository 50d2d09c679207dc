"""How a model family's images become placeholder tokens and positions."""

from abc import ABC, abstractmethod
from typing import ClassVar

from PIL import Image

from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, linear_layout


class ImageProcessor(ABC):
    bidirectional: ClassVar[bool] = False  # whether the rows of an image all see each other
    marker: str  # what the chat template writes for an image
    placeholder: str
    placeholder_id: int

    @abstractmethod
    def resize(self, picture: Image.Image) -> Image.Image:
        """The image processor's first step, to the bit, without its four full-size copies."""

    @abstractmethod
    def prepare(self, picture: Image.Image) -> ImageItem:
        """Runs the processor's other steps."""

    def rotary_layout(self, images: list[PlacedImage]) -> RotaryLayout:
        return linear_layout
