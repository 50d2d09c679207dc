"""Tells image files from other files."""

from pathlib import Path

from PIL import Image

from tgi_eagle.inputs.images import FORMATS

_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def has_image_header(path: Path) -> bool:
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's readers raise many kinds
        return False
    return True
