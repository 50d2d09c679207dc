"""Read a file from a compiled Qt resource (.rcc), where GCompris keeps its photographs."""

import struct
from pathlib import Path

from .common import RecipeError

DIRECTORY_FLAG = 0x2
COMPRESSION_FLAGS = 0x1 | 0x4  # zlib, zstd


def read_resource(archive: Path, name: str) -> bytes:
    """Return the file called `name`, at whatever depth it lies in the archive."""
    content = archive.read_bytes()
    if not content.startswith(b"qres"):
        raise RecipeError(f"{archive} is not a Qt resource file")
    version, tree_start, data_start, names_start = struct.unpack_from(">4I", content, 4)
    node_size = 14 if version == 1 else 22  # Later versions append a timestamp.

    pending = [0]
    while pending:
        node_start = tree_start + pending.pop() * node_size
        name_offset, flags, child_count, target = struct.unpack_from(">IHII", content, node_start)
        if flags & DIRECTORY_FLAG:
            pending.extend(range(target, target + child_count))
        elif _name_at(content, names_start + name_offset) == name:
            if flags & COMPRESSION_FLAGS:
                raise RecipeError(f"{name} in {archive} is compressed, which is not supported")
            (size,) = struct.unpack_from(">I", content, data_start + target)
            start = data_start + target + 4
            return content[start : start + size]
    raise FileNotFoundError(f"{archive} holds no {name}")


def _name_at(content: bytes, position: int) -> str:
    length, _name_hash = struct.unpack_from(">HI", content, position)
    return content[position + 6 : position + 6 + 2 * length].decode("utf-16-be")
