"""A benchmark's results as a table, as advice, as JSON and as a chart."""

import json
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from tgi_eagle.bench.results import Case, Result
from tgi_eagle.core.files import write_atomically

SPECULATING = "speculate "  # how the names of those contenders begin
_MIN_USEFUL_SPEEDUP = 1.05


def table(case: Case) -> Table:
    """One line a contender."""
    result = Table(title=str(case), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    result.add_column("")
    columns = (
        "Tokens\na step",
        "Decoding,\ntokens/s",
        "against\nplain",
        "First\ntoken, s",
        "Overall,\ntokens/s",
    )
    for column in (*columns, "Step, ms: draft\n+ verify + rest", "Memory,\nGB", "Same\nanswers"):
        result.add_column(column, justify="right")
    for each in case.results:
        step, is_partial = each.step_milliseconds, each.skips_the_tower
        result.add_row(
            each.name,
            f"{each.tokens_per_step:.2f}",
            f"{each.decoding_speed:.1f}",
            f"{_ratio(each, case.results[0]):.2f}x",
            "-" if is_partial else f"{each.first_token_seconds:.3f}",
            "-" if is_partial else f"{each.overall_speed:.1f}",
            " + ".join(f"{part:.1f}" for part in step.values()) if step else "-",
            "-" if each.name.startswith("llama.cpp") else f"{each.peak_memory_bytes / 1e9:.2f}",
            f"{each.same_answers(case.results[0])}/{len(each.answers)}",
        )
    return result


def advice(case: Case) -> str:
    plain, ours = case.results[0], [r for r in case.results if r.name.startswith(SPECULATING)]
    if not plain.decoding_speed:
        return f"{case}: the answers were too short to time."
    best = max(ours, key=lambda result: result.decoding_speed)
    gain = min(_ratio(best, plain), best.tokens_per_step)  # any gain beyond that is noise
    if gain < _MIN_USEFUL_SPEEDUP:
        return f"{case}: speculation gives {gain:.2f}x at best. Leave it off, with --draft none."
    others = [r for r in case.results[1:] if r not in ours]
    return (
        f"{case}: --{best.name} decodes {_ratio(best, plain):.2f}x as fast as plain"
        + "".join(f", {_ratio(best, other):.2f}x {other.name}" for other in others)
        + f"; end to end it is {best.overall_speed / plain.overall_speed:.2f}x plain."
    )


def write_json(path: Path, setting: dict[str, Any], cases: list[Case]) -> None:
    figures = (
        "tokens_per_step",
        "decoding_speed",
        "overall_speed",
        "first_token_seconds",
        "step_milliseconds",
        "peak_memory_bytes",
        "skips_the_tower",
    )

    def described(result: Result) -> dict[str, Any]:
        answers = [answer._asdict() for answer in result.answers]
        return {name: getattr(result, name) for name in figures} | {"answers": answers}

    content = [
        {
            "streams": c.streams,
            "context": c.context,
            "results": {r.name: described(r) for r in c.results},
        }
        for c in cases
    ]
    text = json.dumps({"format_version": 1, **setting, "cases": content}, indent=1) + "\n"
    write_atomically(path, text.encode())


def write_chart(path: Path, title: str, cases: list[Case]) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(result.name for case in cases for result in case.results))
    bars = sum(len(case.results) + 1 for case in cases)
    figure = Figure((8, 1 + 0.28 * bars), layout="constrained")
    axes, top = figure.subplots(), 0
    ticks = {}
    for case in cases:
        ticks[top + (len(case.results) - 1) / 2] = str(case).replace(", ", ",\n")
        for row, result in enumerate(case.results, top):
            bar = axes.barh(row, result.decoding_speed, color=f"C{names.index(result.name)}")
            axes.bar_label(
                bar, [f"{result.name}: {_ratio(result, case.results[0]):.2f}x"], padding=4
            )
        top += len(case.results) + 1
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("Decoding, tokens a second over all streams")
    axes.margins(x=0.4)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _ratio(result: Result, baseline: Result) -> float:
    return result.decoding_speed / baseline.decoding_speed if baseline.decoding_speed else 0.0
