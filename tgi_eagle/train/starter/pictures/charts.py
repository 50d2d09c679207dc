"""Draw charts of made-up figures."""

from itertools import accumulate
from random import Random

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image

from tgi_eagle.train.starter.pictures.canvas import ACCENTS
from tgi_eagle.train.starter.templates import Table

STYLES = ("default", "ggplot", "bmh", "seaborn-v0_8-whitegrid", "Solarize_Light2")
_RAMPS = ("viridis", "Blues", "YlOrRd", "coolwarm")


def draw_chart(spec: Table, rng: Random) -> Image.Image:
    # Naming the bundled font keeps the result independent of the fonts installed.
    with style.context(["default", rng.choice(STYLES), {"font.family": "DejaVu Sans"}]):
        figure = Figure(figsize=(5.12, rng.choice((3.4, 3.84, 4.2))), dpi=100, layout="tight")
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_subplot()
        axes.set_title(spec["title"], fontsize=13)
        LAYOUTS[spec["layout"]](axes, spec, rng)
        if "series" in spec:
            axes.legend()
        pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def _labels(spec: Table) -> list[str]:
    return str(spec["labels"]).split(", ")


def _values(spec: Table, rng: Random) -> list[int]:
    return [round(spec["top"] * rng.uniform(0.2, 1)) for _ in _labels(spec)]


def _bars(axes: Axes, spec: Table, rng: Random) -> None:
    labels, series = _labels(spec), spec.get("series", [""])
    width = 0.8 / len(series)
    colours = rng.sample(ACCENTS, len(series))
    for index, name in enumerate(series):
        positions = [slot - 0.4 + (index + 0.5) * width for slot in range(len(labels))]
        bars = axes.bar(positions, _values(spec, rng), width, label=name, color=colours[index])
        axes.bar_label(bars, fontsize=9)
    axes.set_xticks(range(len(labels)), labels)
    axes.set_ylabel(spec["unit"])


def _horizontal_bars(axes: Axes, spec: Table, rng: Random) -> None:
    axes.bar_label(axes.barh(_labels(spec), _values(spec, rng), color=rng.choice(ACCENTS)))
    axes.set_xlabel(spec["unit"])


def _lines(axes: Axes, spec: Table, rng: Random) -> None:
    labels = _labels(spec)
    for name in spec.get("series", [""]):
        trend = rng.uniform(-0.07, 0.1)
        steps = (rng.gauss(trend, 0.06) for _ in labels)
        values = [spec["top"] * min(1, max(0.05, 0.5 + drift)) for drift in accumulate(steps)]
        axes.plot(labels, values, marker=rng.choice("os^"), label=name)
    axes.set_ylabel(spec["unit"])


def _pie(axes: Axes, spec: Table, rng: Random) -> None:
    labels = _labels(spec)
    shares = [rng.uniform(1, 5) for _ in labels]
    axes.pie(shares, labels=labels, autopct="%.0f%%", startangle=rng.randrange(360))


def _scatter(axes: Axes, spec: Table, rng: Random) -> None:
    positions = [rng.uniform(0.1, 1) for _ in range(rng.randint(20, 60))]
    heights = [0.5 + spec["slope"] * (x - 0.5) + rng.gauss(0, 0.07) for x in positions]
    axes.scatter(
        [x * spec["right"] for x in positions],
        [y * spec["top"] for y in heights],
        color=rng.choice(ACCENTS),
    )
    axes.set_xlabel(spec["across"])
    axes.set_ylabel(spec["unit"])


def _ring(axes: Axes, spec: Table, rng: Random) -> None:
    _pie(axes, spec, rng)
    axes.add_patch(Circle((0, 0), 0.4, color="white"))


def _stacked_bars(axes: Axes, spec: Table, rng: Random) -> None:
    labels = _labels(spec)
    bottom = np.zeros(len(labels))
    for name in spec["series"]:
        values = _values(spec, rng)
        axes.bar(labels, values, bottom=bottom, label=name)
        bottom += values
    axes.set_ylabel(spec["unit"])


def _areas(axes: Axes, spec: Table, rng: Random) -> None:
    layers = [sorted(_values(spec, rng)) for _ in spec["series"]]
    axes.stackplot(_labels(spec), layers, labels=spec["series"], alpha=0.8)
    axes.set_ylabel(spec["unit"])


def _histogram(axes: Axes, spec: Table, rng: Random) -> None:
    values = [spec["right"] * rng.betavariate(3, 4) for _ in range(rng.randint(100, 600))]
    axes.hist(values, rng.randint(8, 20), color=rng.choice(ACCENTS), edgecolor="white")
    axes.set_xlabel(spec["across"])
    axes.set_ylabel(spec["unit"])


def _heatmap(axes: Axes, spec: Table, rng: Random) -> None:
    days = ("Mon", "Tue", "Wed", "Thu", "Fri")
    cells = axes.imshow([_values(spec, rng) for _ in days], rng.choice(_RAMPS), aspect="auto")
    axes.set_xticks(range(len(_labels(spec))), _labels(spec))
    axes.set_yticks(range(len(days)), days)
    axes.grid(visible=False)
    axes.figure.colorbar(cells, label=spec["unit"])


LAYOUTS = {
    "bar": _bars,
    "barh": _horizontal_bars,
    "line": _lines,
    "pie": _pie,
    "scatter": _scatter,
    "ring": _ring,
    "stacked": _stacked_bars,
    "area": _areas,
    "histogram": _histogram,
    "heatmap": _heatmap,
}
