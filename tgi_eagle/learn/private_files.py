"""Folders and files that only their owner can read, and the lock on a folder."""

import fcntl
import os
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from tgi_eagle.core.errors import SetupError

_FOLDER_MODE = 0o700
_FILE_MODE = 0o600


def make_private_folder(folder: Path) -> None:
    """One that exists already must be this user's own, and is closed to others."""
    with suppress(FileExistsError):
        folder.mkdir(_FOLDER_MODE, parents=True)
    check_own_folder(folder)
    if stat.S_IMODE(folder.stat().st_mode) != _FOLDER_MODE:
        folder.chmod(_FOLDER_MODE)


def check_own_folder(folder: Path) -> None:
    found = folder.lstat()
    if stat.S_ISLNK(found.st_mode):
        raise SetupError(f"{folder} is a symbolic link, so it cannot be kept private")
    if not stat.S_ISDIR(found.st_mode):
        raise SetupError(f"{folder} is not a folder")
    if found.st_uid != os.geteuid():
        raise SetupError(f"{folder} belongs to another user, so it cannot be kept private")


def write_private_file(path: Path, content: bytes) -> None:
    """It appears whole or not at all. A kill can leave the hidden file `.NAME.partial`."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=_open_private) as file:
            os.fchmod(file.fileno(), _FILE_MODE)  # a umask may have taken the owner's bits too
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, _FILE_MODE)


def lock_folder(folder: Path) -> int:
    """Returns a descriptor. The lock lasts until that is closed, or the process ends.

    It is on the folder itself, so it needs no room on the disk and leaves no file.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise SetupError(
                f"another server is learning in {folder}; give each its own --learn"
            ) from None
        raise SetupError(f"{folder} cannot be locked: {error.strerror}") from error
    return descriptor


def is_locked(folder: Path) -> bool:
    """Several may ask at once."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class FolderLock:
    """A lock that follows its folder, if that is deleted and made anew."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def hold(self) -> None:
        """Makes the folder if it is missing. Call it again in case it has been deleted."""
        folder = self._folder
        if not folder.exists():
            make_private_folder(folder)
        held = self._descriptor
        if held is not None and os.path.samestat(os.fstat(held), folder.stat()):
            return
        self.release()
        self._descriptor = lock_folder(folder)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
