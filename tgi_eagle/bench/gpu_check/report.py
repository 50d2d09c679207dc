"""The report: each part's result and output, with nothing that names the user or the machine."""

import getpass
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[3]

_MOST_CHARACTERS = 40_000  # of one part's output
_SHORTEST_SECRET = 8  # a shorter value is a setting, such as that of MAX_TOTAL_TOKENS


class Result(NamedTuple):
    name: str
    failure: str | None
    seconds: float
    output: str

    @property
    def summary(self) -> str:
        outcome = f"FAILED: {self.failure}" if self.failure else "passed"
        return f"{self.name:32} {self.seconds:4.0f} s  {outcome}"


class Report:
    """The file is written again after each part, so a run that is cut short leaves one too."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path = path
        self._results: dict[str, Result | None] = dict.fromkeys(names)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, result: Result) -> None:
        self._results[result.name] = result._replace(output=_shortened(_redacted(result.output)))
        self._write()

    @property
    def has_passed(self) -> bool:
        return all(result and not result.failure for result in self._results.values())

    @property
    def verdict(self) -> str:
        ran = [result for result in self._results.values() if result]
        failed, left = sum(bool(result.failure) for result in ran), len(self._results) - len(ran)
        return f"Parts: {len(ran) - failed} passed, {failed} failed, {left} not run."

    def _write(self) -> None:
        lines = [
            f"tgi-eagle gpu-check, {date.today()}, on {os.cpu_count()} cores",
            self.verdict,
            "",
        ]
        for name, result in self._results.items():
            lines.append(result.summary if result else f"{name:40} not run")
        for result in filter(None, self._results.values()):
            lines += ["", f"==== {result.name}", result.output.rstrip()]
        self._path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def is_secret(variable: str) -> bool:
    return bool(re.search("TOKEN(?!IZERS)|KEY|SECRET|PASSW|CREDENTIAL", variable.upper()))


def _redacted(text: str) -> str:
    for name, value in os.environ.items():
        if is_secret(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    folders = {
        os.path.expanduser("~"): "~",  # noqa: PTH111  # `Path.home` raises if there is none
        sys.base_prefix: "<python>",
        sys.prefix: "<python>",
        str(CHECKOUT): "<checkout>",
    }
    for folder in sorted(folders, key=len, reverse=True):  # one may lie within another
        if folder != "/":
            text = re.sub(rf"(?<![\w>]){re.escape(folder)}(?![\w-])", folders[folder], text)
    names = {platform.node(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if name not in ("", "root"):  # that is nobody's name, and a tree has one
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
