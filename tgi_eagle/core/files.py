"""Reading and writing whole files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from tgi_eagle.core.errors import SetupError

_PARTIAL = ".partial"

Content = bytes | Callable[[BinaryIO], None]  # or what writes a file too large to copy in memory


def write_atomically(path: Path, content: Content) -> None:
    """A crash or a full disk leaves the old file as it was."""
    write_together(path.parent, {path.name: content})


def write_together(
    folder: Path, contents: Mapping[str, Content], backup: Path | None = None
) -> None:
    """No file is replaced until all are on disk. The old ones move to `backup`, a new folder."""
    partials = {name: folder / f".{name}{_PARTIAL}" for name in contents}
    try:
        for name, content in contents.items():
            with _writing(folder / name), partials[name].open("wb") as file:
                if callable(content):
                    content(file)
                else:
                    file.write(content)
                file.flush()
                os.fsync(file.fileno())
        with _writing(folder), ExitStack() as undo:
            if backup:
                backup.mkdir()
                undo.callback(backup.rmdir)
                for name in filter(lambda name: (folder / name).exists(), contents):
                    (folder / name).rename(backup / name)
                    undo.callback((backup / name).replace, folder / name)
            for name, partial in partials.items():
                is_new = not (folder / name).exists()
                partial.replace(folder / name)
                if is_new:
                    undo.callback((folder / name).unlink)
            undo.pop_all()
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def make_writable_folder(folder: Path) -> None:
    """Fails now, and not after hours of work."""
    if folder.is_file():
        raise SetupError(f"{folder} is a file, not a folder")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()


def is_partial(path: Path) -> bool:
    """Whether it is what a killed write left behind."""
    return path.name.startswith(".") and path.suffix == _PARTIAL


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"{path} cannot be written: {error.strerror}; nothing was replaced"
        ) from error
