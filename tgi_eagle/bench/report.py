"""A benchmark's results as tables and as JSON."""

import json
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from tgi_eagle.bench.caveats import caveats, pause_caveats
from tgi_eagle.bench.comparison import Comparison, decoding, whole_request
from tgi_eagle.bench.pause import PauseCase
from tgi_eagle.bench.results import Case, Result
from tgi_eagle.core.files import write_atomically

_FIGURES = (
    "tokens_per_step",
    "decoding_speed",
    "overall_speed",
    "first_token_seconds",
    "step_milliseconds",
    "peak_memory_bytes",
    "skips_the_tower",
    "request_seconds",
    "tokens_per_answer",
    "is_external",
)


def table(case: Case) -> Table:
    """One row a contender."""
    result = _table(
        str(case),
        "Whole request,\ntokens/s" if case.streams == 1 else "Throughput,\ntokens/s",
        "against\nplain",
        "Request,\ns",
        "Decoding,\ntokens/s",
        "against\nplain",
        "First\ntoken, s",
        "Tokens an\nanswer",
        "Tokens\na step",
        "Step, ms: draft\n+ verify + rest",
        "Memory,\nGB",
        "Same\nanswers",
    )
    plain = case.results[0]
    for each in case.results:
        step, is_partial = each.step_milliseconds, each.skips_the_tower
        has_memory = not (each.is_external or each.name.startswith("llama.cpp"))
        result.add_row(
            each.name,
            "-" if is_partial else f"{each.overall_speed:.1f}",
            "" if each is plain else _cell(whole_request(each, plain, case.rounds)),
            "-" if is_partial else f"{each.request_seconds:.3f}",
            f"{each.decoding_speed:.1f}",
            "" if each is plain else _cell(decoding(each, plain, case.rounds)),
            "-" if is_partial else f"{each.first_token_seconds:.3f}",
            f"{each.tokens_per_answer:.1f}",
            f"{each.tokens_per_step:.2f}" if each.has_step_counts else "-",
            " + ".join(f"{part:.1f}" for part in step.values()) if step else "-",
            f"{each.peak_memory_bytes / 1e9:.2f}" if has_memory else "-",
            f"{each.same_answers(plain)}/{len(each.answers)}",
        )
    return result


def pause_table(case: PauseCase) -> Table:
    result = _table(
        "A text stream while a picture is read",
        "Longest gap, s:\nmedian",
        "\nworst",
        "against\nplain",
        "Picture's first\ntoken, s",
    )
    for each in case.results:
        result.add_row(
            each.name,
            f"{each.longest_gap_seconds:.3f}",
            f"{max(pause.longest_gap_seconds for pause in each.pauses):.3f}",
            "" if each is case.results[0] else _cell(case.against_plain(each)),
            f"{each.first_token_seconds:.3f}",
        )
    return result


def write_json(
    path: Path, setting: dict[str, Any], cases: list[Case], pause: PauseCase | None = None
) -> None:
    content = {"format_version": 1, **setting, "cases": [_case_json(case) for case in cases]}
    if pause:
        content["pause"] = _pause_json(pause)
    write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())


def _table(title: str, *columns: str) -> Table:
    result = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    result.add_column("")
    for column in columns:
        result.add_column(column, justify="right")
    return result


def _cell(comparison: Comparison | None) -> str:
    if comparison is None:
        return "-"
    verdict = "no diff." if comparison.is_different is False else f"{comparison.ratio:.2f}x"
    return f"{verdict}\n{comparison.spread}"


def _case_json(case: Case) -> dict[str, Any]:
    def against(ours: Result, theirs: Result) -> dict[str, Any]:
        return {
            "whole_request": _comparison_json(whole_request(ours, theirs, case.rounds)),
            "decoding": _comparison_json(decoding(ours, theirs, case.rounds)),
        }

    def described(result: Result) -> dict[str, Any]:
        figures = {name: getattr(result, name) for name in _FIGURES}
        if result.is_external:
            figures["peak_memory_bytes"] = None
        if not result.has_step_counts:
            figures["tokens_per_step"] = None
        others = [other for other in case.results if other is not result]
        return figures | {
            "against": {other.name: against(result, other) for other in others},
            "answers": [answer._asdict() for answer in result.answers],
        }

    return {
        "streams": case.streams,
        "context": case.context,
        "caveats": caveats(case),
        "results": {result.name: described(result) for result in case.results},
    }


def _pause_json(case: PauseCase) -> dict[str, Any]:
    results = {
        result.name: {
            "longest_gap_seconds": result.longest_gap_seconds,
            "first_token_seconds": result.first_token_seconds,
            "against_plain": _comparison_json(case.against_plain(result)),
            "turns": [p._asdict() | {"picture": p.picture._asdict()} for p in result.pauses],
        }
        for result in case.results
    }
    return {"caveats": pause_caveats(case), "results": results}


def _comparison_json(comparison: Comparison | None) -> dict[str, Any] | None:
    return comparison.as_json() if comparison else None
