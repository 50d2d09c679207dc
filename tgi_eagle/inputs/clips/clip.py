"""An opened video, from which a model's processor picks frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from PIL import Image

from tgi_eagle.core.cancellation import RequestCancelledError, raise_if_cancelled
from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.images import decode_image

MAX_DECODING_SECONDS = 120  # for one video, with the resizing of its frames


class Clip(ABC):
    frames: int
    fps: float  # frame i is what is shown at `i / fps`
    width: int  # when upright
    height: int
    is_sampled: bool  # whether the sender has already chosen the frames

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The frames at `indices`, which ascend and may repeat. It is called once."""


def too_slow() -> RequestError:
    return RequestError(f"decoding it takes more than the limit of {MAX_DECODING_SECONDS} s")


class FrameList(Clip):
    """A picture file for each frame."""

    is_sampled = True

    def __init__(self, files: Sequence[bytes], fps: float) -> None:
        self._files = files
        self._deadline = Deadline.after(MAX_DECODING_SECONDS)
        self.frames, self.fps = len(files), fps
        self.width, self.height = self._decode(0).size

    def read(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            frame = self._decode(index)
            if frame.size != (self.width, self.height):
                raise RequestError(
                    f"frame {index + 1} is {frame.width} x {frame.height}, "
                    f"and the first is {self.width} x {self.height}"
                )
            yield frame

    def _decode(self, index: int) -> Image.Image:
        raise_if_cancelled()
        if self._deadline.has_passed:
            raise too_slow()
        try:
            return decode_image(self._files[index])
        except RequestCancelledError:
            raise
        except RequestError as error:
            raise RequestError(f"frame {index + 1}: {error}") from error
