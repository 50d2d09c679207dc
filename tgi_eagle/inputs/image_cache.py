"""The feature cache: knows pictures and clips by content, so that each is encoded once."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable

from tgi_eagle.inputs.prompt import ImageItem


class ImageCache:
    """Holds pixels until they are encoded, and features from then on. Safe across threads."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._images: OrderedDict[bytes, ImageItem] = OrderedDict()  # the newest last
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        with self._lock:
            return sum(image.size_bytes for image in self._images.values())

    def get(self, content: bytes, prepare: Callable[[], ImageItem]) -> ImageItem:
        return self.get_by_digest(hashlib.sha256(content).digest(), prepare)

    def get_by_digest(self, digest: bytes, prepare: Callable[[], ImageItem]) -> ImageItem:
        with self._lock:
            image = self._images.get(digest)
        if image is None:
            image = prepare()
            image.digest = digest
        return self._remember(image) if self.capacity_bytes else image

    def clear(self) -> None:
        with self._lock:
            self._images.clear()

    def _remember(self, image: ImageItem) -> ImageItem:
        with self._lock:
            image = self._images.setdefault(image.digest, image)
            self._images.move_to_end(image.digest)
            excess = sum(each.size_bytes for each in self._images.values()) - self.capacity_bytes
            # The newest stays even if it is too large: its features will be far smaller.
            while excess > 0 and len(self._images) > 1:
                excess -= self._images.popitem(last=False)[1].size_bytes
        return image
