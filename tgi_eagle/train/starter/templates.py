"""Reads the files in `data/`, and fills the gaps in their text."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, TypeVar

Table = dict[str, Any]
_Item = TypeVar("_Item")

_DATA = Path(__file__).parent / "data"
_GAP = re.compile(
    r"""\{ (?: (?P<low>\d+) - (?P<high>\d+)
             | (?P<name> (?P<pool>[a-z_]+) \d? )
             | (?P<options> [^{}]+ / [^{}]+ ) ) \}""",
    re.VERBOSE,
)
_A_BEFORE_VOWEL = re.compile(r"\ba (?=[aeio])")


@cache
def read_table(name: str) -> Table:
    return tomllib.loads((_DATA / f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _words(pool: str) -> list[str]:
    """A list of them, or a text that parts them with " | " or with a line's end."""
    words: list[str] | str = read_table("words")[pool]
    if isinstance(words, list):
        return words
    return [word for line in words.splitlines() for word in line.split(" | ")]


class Filler:
    """Turns `{3-9}` into a number, `{a/b}` into either, and `{city}` into one from `words.toml`.

    Every `{city}` that one filler meets is the same city, and `{city2}` is another.
    """

    def __init__(self, rng: Random, **given: str) -> None:
        self._rng = rng
        self._chosen = given

    def fill(self, text: str) -> str:
        return _A_BEFORE_VOWEL.sub("an ", _GAP.sub(self._fill_gap, text))

    def fill_table(self, table: Table) -> Table:
        return {key: self._fill_value(value) for key, value in table.items()}

    def _fill_value(self, value: object) -> object:
        if isinstance(value, list):
            return [self._fill_value(item) for item in value]
        return self.fill(value) if isinstance(value, str) else value

    def _fill_gap(self, gap: re.Match[str]) -> str:
        if gap["low"]:
            return str(self._rng.randint(int(gap["low"]), int(gap["high"])))
        if gap["options"]:
            return self._rng.choice(gap["options"].split("/"))
        if gap["name"] not in self._chosen:
            unused = [word for word in _words(gap["pool"]) if word not in self._chosen.values()]
            self._chosen[gap["name"]] = self.fill(self._rng.choice(unused))
        return self._chosen[gap["name"]]


def shuffled_forever(items: Sequence[_Item], rng: Random) -> Iterator[_Item]:
    """Every item once before any comes again, so that a short run meets them evenly."""
    while True:
        yield from rng.sample(items, len(items))
