"""A benchmark's results as a chart: whole requests on the left, decoding on the right."""

from pathlib import Path

from tgi_eagle.bench.comparison import decoding, whole_request
from tgi_eagle.bench.results import Case, decoding_speed, overall_speed

_PANELS = (("Whole request", overall_speed, whole_request), ("Decoding", decoding_speed, decoding))


def write_chart(path: Path, title: str, cases: list[Case]) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(result.name for case in cases for result in case.results))
    rows = [(case, result) for case in cases for result in case.results]
    figure = Figure((11, 1.3 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (heading, speed, compare) in zip(panels, _PANELS, strict=True):
        for row, (case, result) in enumerate(rows):
            plain = case.results[0]
            if comparison := compare(result, plain, case.rounds):
                bar = axes.barh(row, speed(result.groups), color=f"C{names.index(result.name)}")
                axes.bar_label(bar, ["" if result is plain else str(comparison)], padding=4)
        axes.set_xlabel(f"{heading}, tokens a second over all streams")
        axes.margins(x=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [f"{case}: {result.name}" for case, result in rows])
    panels[0].invert_yaxis()
    figure.savefig(path)
