"""The report's charts, each an SVG image in a data URL."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lowres.config.sizes import format_bytes
from lowres.report.history import History
from lowres.report.summary import Curve

# Colour-blind readers can also tell these apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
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


def charts(stages: Sequence[History]) -> Iterator[Chart]:
    if any(stage.last_step for stage in stages):
        yield _draw_chart("Training loss", partial(_plot_over_steps, stages, lambda it: it.log.loss.points()))
    for name in dict.fromkeys(name for it in stages for name in it.log.metrics):
        yield _draw_chart(f"Evaluation: {name}", partial(_plot_over_steps, stages, partial(_eval_points, name)))
    if any(stage.last_step for stage in stages):
        yield _draw_chart("Examples a second", partial(_plot_over_steps, stages, _throughput, from_zero=True))
    if any(stage.log.peaks for stage in stages):
        yield _draw_chart("Memory of a device: planned and measured tensors", partial(_plot_memory, stages))
    lengths = [(stage, seconds) for stage in stages if (seconds := stage.clip_seconds()) is not None and len(seconds)]
    if lengths:
        yield _draw_chart("Clip lengths in training", partial(_plot_lengths, stages, lengths))


def _draw_chart(title: str, draw: Callable[[Axes], None]) -> Chart:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure, image = Figure(figsize=(5.4, 3), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _colour(stages: Sequence[History], stage: History) -> str:
    return COLOURS[[it.run for it in stages].index(stage.run) % len(COLOURS)]


def _throughput(stage: History) -> np.ndarray:
    seconds = stage.log.seconds_per_example.points()
    return np.stack([seconds[:, 0], 1 / seconds[:, 1]], 1)


def _eval_points(name: str, stage: History) -> np.ndarray:
    return stage.log.metrics.get(name, Curve()).points()


def _plot_over_steps(
    stages: Sequence[History], points_of: Callable[[History], np.ndarray], axes: Axes, *, from_zero: bool = False
) -> None:
    starts = list(accumulate((stage.last_step for stage in stages), initial=0))
    for stage, start in zip(stages, starts, strict=False):
        steps, values = points_of(stage).T
        if len(steps):
            marker = "o" if len(steps) < 30 else ""
            axes.plot(start + steps, values, color=_colour(stages, stage), marker=marker, markersize=4, linewidth=1.3)
        if start:
            axes.axvline(start + 0.5, color="#999", linewidth=0.8, linestyle=":")
    axes.set(xlabel="step, over all stages" if len(stages) > 1 else "step", xlim=(0, 1.03 * max(starts[-1], 1)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y", color="#e4e4e4")
    if from_zero:
        axes.set_ylim(bottom=0)


def _plot_memory(stages: Sequence[History], axes: Axes) -> None:
    rows = [(f"{stage.name[:24]}\n{kind}", sizes) for stage in stages for kind, sizes in stage.log.peaks.items()]
    places, sizes = np.arange(len(rows)), np.array([sizes for _, sizes in rows])
    for column, (label, colour) in enumerate({"planned": "#c4c4c4", "measured": "#444"}.items()):
        bars = axes.barh(places + 0.38 * column, sizes[:, column], 0.36, color=colour, label=label)
        axes.bar_label(bars, list(map(format_bytes, sizes[:, column])), padding=3, fontsize=8)
    axes.set_yticks(places + 0.19, [name for name, _ in rows])
    axes.set(xticks=[], xlim=(0, 1.25 * sizes.max()), ylim=(len(rows), -0.6))
    axes.spines["bottom"].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    axes.figure.set_figheight(max(3, 1 + 0.42 * len(rows)))  # type: ignore[union-attr]


def _plot_lengths(stages: Sequence[History], lengths: list[tuple[History, np.ndarray]], axes: Axes) -> None:
    edges = np.linspace(0, max(seconds.max() for _, seconds in lengths), 31)
    for stage, seconds in lengths:
        axes.stairs(np.histogram(seconds, edges)[0], edges, color=_colour(stages, stage), linewidth=1.3)
    axes.set(xlabel="seconds", ylabel="rows")
