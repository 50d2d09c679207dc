"""Finds the pictures in a folder that may hold other things too."""

from collections.abc import Iterator
from pathlib import Path

from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.image_files import has_image_header, has_image_suffix


def find_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures and the other files, sorted, with those of subfolders but no hidden one."""
    pictures, others = [], []
    for path in sorted(_visible_entries(folder)):
        if _is_picture(path):
            pictures.append(path)
        else:
            others.append(path)
    return pictures, others


def _visible_entries(folder: Path) -> Iterator[Path]:
    """A link to a folder is not followed, since it may lead in a circle."""
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise SetupError(f"{folder}: {error.strerror}") from error
    for path in entries:
        if path.is_dir() and not path.is_symlink():
            yield from _visible_entries(path)
        else:
            yield path


def _is_picture(path: Path) -> bool:
    """A damaged picture or a broken link counts, so that it is reported."""
    if path.exists() and not path.is_file():
        return False
    return has_image_suffix(path.name) or has_image_header(path)
