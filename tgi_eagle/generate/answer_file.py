"""A batch job's output: JSONL that grows a row at a time, and is the job's only checkpoint."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import write_atomically

AnswerRow = dict[str, Any]

_ROW_START = b'{"index": '
_OWN_FIELDS = {"index", "text", "finish_reason", "error", "input_hash", "settings_hash"}
# JSON lets these stand unescaped, but some readers split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class AnswerFile:
    """Get one from `open_answer_file`."""

    def __init__(self, path: Path, handles: ExitStack) -> None:
        self._path = path
        self._handles = handles
        self._file = self._open_locked()

    def read(self) -> list[AnswerRow]:
        """Leaves out a torn last line, and refuses a file that anything else wrote."""
        rows: list[AnswerRow] = []
        with self._path.open("rb") as file:
            lines = (line for line in file if line.strip())
            for line in lines:
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict) and row.keys() >= _OWN_FIELDS:
                    rows.append(row)
                elif row is not None or not _is_torn(line, bool(rows)) or any(lines):
                    raise SetupError(
                        f"{self._path} has a line that `generate` did not write, after "
                        f"{len(rows)} of its rows; choose another --out"
                    )
        return rows

    def replace(self, rows: Iterable[AnswerRow]) -> None:
        """Makes these its rows, in the input's order. A crash or a full disk loses none."""
        content = b"".join(map(_encode, sorted(rows, key=lambda row: row["index"])))
        if self._path.read_bytes().startswith(content):  # cutting a file takes no room
            self._file.truncate(len(content))
            os.fsync(self._file.fileno())
        else:
            mode = self._path.stat().st_mode
            write_atomically(self._path.resolve(), content)
            self._path.chmod(mode)
            self._file = self._open_locked()

    def append(self, row: AnswerRow) -> None:
        rest = _encode(row)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise SetupError(
                f"{self._path} cannot be written: {error.strerror}; "
                "its rows are kept, so repeat the command to resume"
            ) from error

    def _open_locked(self) -> FileIO:
        try:
            file = self._handles.enter_context(FileIO(self._path, "a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(f"{self._path} is being written by another job") from error
        except OSError as error:
            raise SetupError(f"{self._path} cannot be written: {error.strerror}") from error
        return file


@contextmanager
def open_answer_file(path: Path) -> Iterator[AnswerFile]:
    """A job that fails before its first row leaves no file."""
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise SetupError(f"{path}: --out must be a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as handles:
        answer_file = AnswerFile(path, handles)
        try:
            yield answer_file
        finally:
            if is_new and not path.stat().st_size:
                path.resolve().unlink()


def _is_torn(line: bytes, follows_rows: bool) -> bool:
    # After a power cut, a file may end in zeros.
    line = line.rstrip(b"\0\r\n" if follows_rows else b"\r\n")
    return _ROW_START.startswith(line[: len(_ROW_START)]) and b"\r" not in line


def _encode(row: AnswerRow) -> bytes:
    text = json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"  # a file's name may not be UTF-8
