"""The report's charts, each an SVG image in a data URL."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lowres.config.sizes import format_bytes
from lowres.errors import counted
from lowres.report.history import History
from lowres.report.scores import is_fraction
from lowres.report.summary import Curve

# Colour-blind readers can also tell these apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222"]
# For each round of the colours. matplotlib and CSS have the same names for these lines.
_LINES_AND_MARKERS = [("solid", "o"), ("dashed", "s"), ("dotted", "^")]
_LEGEND_CHARACTERS = 56  # across a chart
_STYLE = {
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "text.parse_math": False,  # a folder's name may hold a `$`
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Chart(NamedTuple):
    title: str
    url: str


class Pen(NamedTuple):
    colour: str
    line: str
    marker: str


def pen_of(stages: Sequence[History], stage: History) -> Pen:
    """Return how a stage is drawn, in every chart and beside its name."""
    rounds, colour = divmod(stages.index(stage), len(_COLOURS))
    return Pen(_COLOURS[colour], *_LINES_AND_MARKERS[rounds % len(_LINES_AND_MARKERS)])


def charts(stages: Sequence[History]) -> Iterator[Chart]:
    if any(stage.last_step for stage in stages):
        yield _draw_chart("Training loss", partial(_plot_over_steps, stages, lambda it: it.log.loss.points()))
    for name in dict.fromkeys(name for it in stages for name in it.log.metrics):
        yield _draw_chart(f"Evaluation: {name}", partial(_plot_metric, stages, name))
    if any(stage.last_step for stage in stages):
        yield _draw_chart("Examples a second", partial(_plot_throughput, stages))
    lengths = [(stage, seconds) for stage in stages if (seconds := stage.clip_seconds()) is not None and len(seconds)]
    if lengths:
        yield _draw_chart("Clip lengths in training", partial(_plot_lengths, stages, lengths))
    if any(stage.log.peaks for stage in stages):  # last, because it is tall if there are many runs
        yield _draw_chart("Memory of a device: planned and measured tensors", partial(_plot_memory, stages))


def _draw_chart(title: str, draw: Callable[[Axes], None]) -> Chart:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure, image = Figure(figsize=(4.8, 2.7), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _add_legend(axes: Axes, names: dict[Any, str]) -> None:
    """Name the lines under the chart, which grows to make room."""
    if not names:
        return
    columns = min(4, max(1, _LEGEND_CHARACTERS // (max(map(len, names.values())) + 7)))
    texts = [textwrap.fill(name, _LEGEND_CHARACTERS - 7) for name in names.values()]
    figure = cast(Figure, axes.figure)
    figure.legend(list(names), texts, loc="outside lower center", ncols=columns, columnspacing=1.2, handlelength=2.6)
    lines = math.ceil(sum(text.count("\n") + 1 for text in texts) / columns)
    figure.set_figheight(figure.get_figheight() + 0.19 * lines)


def _plot_metric(stages: Sequence[History], name: str, axes: Axes) -> None:
    _plot_over_steps(stages, lambda it: it.log.metrics.get(name, Curve()).points(), axes)
    if all(is_fraction(stage, name) for stage in stages if name in stage.log.metrics):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_throughput(stages: Sequence[History], axes: Axes) -> None:
    def points_of(stage: History) -> np.ndarray:
        seconds = stage.log.seconds_per_example.points()
        return np.stack([seconds[:, 0], 1 / seconds[:, 1]], 1)

    _plot_over_steps(stages, points_of, axes)
    axes.set_ylim(bottom=0)


def _plot_over_steps(stages: Sequence[History], points_of: Callable[[History], np.ndarray], axes: Axes) -> None:
    names = {}
    for stage in stages:
        (steps, values), pen = points_of(stage).T, pen_of(stages, stage)
        if len(steps):
            marker = pen.marker if len(steps) < 30 else ""
            (line,) = axes.plot(stage.offset + steps, values, c=pen.colour, ls=pen.line, lw=1.3, marker=marker, ms=4)
            names[line] = stage.name
    starts = {stage.offset for stage in stages} - {0}
    for start in sorted(starts):
        axes.axvline(start, color="#999", linewidth=0.8, linestyle=":")
    end = max(1, *(stage.offset + stage.last_step for stage in stages))
    axes.set(xlabel="step, counted from the first stage" if starts else "step", xlim=(-0.02 * end, 1.03 * end))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e4e4e4")
    if len(stages) > 1:
        _add_legend(axes, names)


def _plot_memory(stages: Sequence[History], axes: Axes) -> None:
    rows = [
        (f"{textwrap.fill(stage.name, 24)}\n{kind}", sizes)
        for stage in stages
        for kind, sizes in stage.log.peaks.items()
    ]
    places, sizes = np.arange(len(rows)), np.array([sizes for _, sizes in rows])
    for column, (label, colour) in enumerate({"planned": "#c4c4c4", "measured": "#444"}.items()):
        bars = axes.barh(places + 0.38 * column, sizes[:, column], 0.36, color=colour, label=label)
        axes.bar_label(bars, list(map(format_bytes, sizes[:, column])), padding=3, fontsize=8)
    axes.set_yticks(places + 0.19, [name for name, _ in rows])
    axes.set(xticks=[], xlim=(0, 1.3 * sizes.max()), ylim=(len(rows), -0.6))
    axes.spines["bottom"].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    lines = max(name.count("\n") + 1 for name, _ in rows)
    cast(Figure, axes.figure).set_figheight(max(2.7, 0.6 + 0.19 * lines * len(rows)))


def _plot_lengths(stages: Sequence[History], lengths: list[tuple[History, np.ndarray]], axes: Axes) -> None:
    edges = np.linspace(0, max(seconds.max() for _, seconds in lengths), 31)
    # Runs on the same data share a line, because the last one drawn would hide the others.
    alike: dict[tuple[int, ...], list[History]] = {}
    for stage, seconds in lengths:
        alike.setdefault(tuple(np.histogram(seconds, edges)[0]), []).append(stage)
    names = {}
    for counts, (first, *others) in alike.items():
        pen = pen_of(stages, first)
        line = axes.stairs(counts, edges, color=pen.colour, linestyle=pen.line, linewidth=1.3)
        more = others[0].name if len(others) == 1 else counted(len(others), "other run")
        names[line] = f"{first.name} and {more}" if others else first.name
    axes.set(xlabel="seconds", ylabel="rows")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    if len(stages) > 1:
        _add_legend(axes, names)
