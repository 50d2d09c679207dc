"""The files of stored traffic. Any process may list and read them while a shard writes."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple, Self

from safetensors.torch import load

from tgi_eagle.train.features import Features

_NAME = re.compile(
    r"(\d{16})-([0-9a-f]{16})-([0-9a-f]{16})-(0|[1-9]\d*)-([1-9]\d*)-([0-9a-f]{8})\.safetensors",
    re.ASCII,
)


class StoredSample(NamedTuple):
    """What a file's name says."""

    serial: int  # rises with each sample, also across restarts
    subject: str  # 16 hexadecimal digits, as in its `Features`
    key: str  # a hash of the request and of its answer so far
    part: int  # a long answer is cut into several samples, from 0
    answer_tokens: int
    checksum: int

    @property
    def name(self) -> str:
        return (
            f"{self.serial:016d}-{self.subject}-{self.key}-{self.part}-{self.answer_tokens}-"
            f"{self.checksum:08x}.safetensors"
        )

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        """None for a file that is not a sample."""
        if not (match := _NAME.fullmatch(name)):
            return None
        serial, subject, key, part, tokens, checksum = match.groups()
        return cls(int(serial), subject, key, int(part), int(tokens), int(checksum, 16))


def list_samples(folder: Path) -> list[StoredSample]:
    """The oldest first. No file is opened, and a folder that is gone has none."""
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []
    return sorted(filter(None, map(StoredSample.from_name, names)))


def read_sample(folder: Path, sample: StoredSample) -> Features | None:
    """None if it has been deleted or is damaged."""
    try:
        content = (folder / sample.name).read_bytes()
    except OSError:
        return None
    if zlib.crc32(content) != sample.checksum:
        return None
    return Features(**load(content), subject=sample.subject)
