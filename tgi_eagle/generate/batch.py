"""Offline batch inference: answers every item of a source, and resumes where it stopped."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.generate.answer_file import AnswerRow, open_answer_file
from tgi_eagle.generate.settings import GenerateSettings
from tgi_eagle.generate.sources import Item
from tgi_eagle.train.settings import Progress

_START_OVER = "choose another --out, or delete it to start over"


@dataclass(frozen=True)
class Summary:
    out: Path
    rows: list[AnswerRow]
    resumed: int  # the rows that an earlier run had answered
    new_tokens: int
    seconds: float

    @property
    def failures(self) -> list[AnswerRow]:
        return [row for row in self.rows if row["error"]]

    def __str__(self) -> str:
        failures = self.failures
        answered = len(self.rows) - len(failures)
        text = (
            f"{self.out} holds {len(self.rows)} rows: {answered} answered, {len(failures)} failed."
        )
        if self.resumed:
            text += f"\nAn earlier run answered {self.resumed} of them."
        if self.new_tokens:
            text += f"\nThis run wrote {self.new_tokens:,} tokens in {self.seconds:.1f} s."
        if cut_short := sum(row["finish_reason"] == "length" for row in self.rows):
            text += f"\n{cut_short} reached --max-new-tokens, and may be cut short."
        if failures:
            text += f"\nThe first failure, {_name(failures[0])}: {failures[0]['error']!r}"
        return text


def run_batch_job(
    options: ModelOptions,
    settings: GenerateSettings,
    items: Iterable[Item],
    out: Path,
    progress: Progress,
) -> Summary:
    """`items` is read twice. Rows that failed in an earlier run are tried again."""
    with open_answer_file(out) as answer_file:
        rows, total = _match_answers(items, answer_file.read(), out)

        from tgi_eagle.generate.answerer import Answerer  # only now, since it imports torch

        answerer = Answerer(options, settings)
        if any(row["settings_hash"] != answerer.settings_hash for row in rows):
            raise SetupError(
                f"{out} holds answers from another model, or with another --system, --schema, "
                "--max-new-tokens, --temperature, --seed, --dtype, --quantize, "
                "--kv-cache-dtype, --max-image-edge, --video-fps or --video-max-frames; "
                f"{_START_OVER}"
            )
        answer_file.replace(rows)

        done = {row["index"] for row in rows}
        started, new_tokens, failed = time.monotonic(), 0, 0
        progress("Answering", len(rows) / total, f"{len(rows)} of {total} rows")
        for row in answerer.answer(item for item in items if item.label["index"] not in done):
            answer_file.append(row)
            rows.append(row)
            new_tokens += row["completion_tokens"]
            if row["error"]:
                failed += 1
            progress(
                "Answering", len(rows) / total, f"{len(rows)} of {total} rows, {failed} failed"
            )
        answer_file.replace(rows)
    return Summary(out, rows, len(done), new_tokens, time.monotonic() - started)


def _match_answers(
    items: Iterable[Item], stored: list[AnswerRow], out: Path
) -> tuple[list[AnswerRow], int]:
    """The stored answers, once each is known to be that of its item, and the number of items."""
    unmatched = {_name(row): row for row in stored if not row["error"]}
    matched, total, first_error, any_is_readable = [], 0, "", False
    for item in items:
        total += 1
        row = unmatched.get(_name(item.label))
        if any_is_readable and row is None:
            continue
        try:
            input_hash = item.digest(item.read())
        except (RequestError, SetupError) as error:
            first_error = first_error or f"{_name(item.label)}: {error}"
            continue
        any_is_readable = True
        if row is not None and row["input_hash"] == input_hash:
            matched.append(unmatched.pop(_name(row)) | item.label)  # new pictures shift an index
    if not total:
        raise SetupError("--data holds no rows or pictures")
    if not any_is_readable:
        raise SetupError(f"nothing in --data can be read; {first_error}")
    if unmatched:
        raise SetupError(
            f"{out} holds answers to other data or another prompt: {next(iter(unmatched))} "
            f"has changed or is gone; {_START_OVER}"
        )
    return matched, total


def _name(label: AnswerRow) -> str:
    """What tells an item from the others, in every run."""
    return repr(label["path"]) if "path" in label else f"index {label['index']}"
