"""Line charts of a run's metrics, drawn by matplotlib."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel_trainer.io.figures import to_png
from accel_trainer.reporting.html.history import LARGEST, Mark, Points

COLOURS = ("#3b6fb6", "#e4572e", "#2a9d6f", "#9b5de5", "#c99700", "#17a2b8", "#d6336c", "#6c757d")
MARK_COLOURS = {"resume": "#2a9d6f", "rollback": "#d6336c", "skip": "#c99700"}
GOLDEN_TURN = 0.381966  # Of the colour wheel. No multiple of it comes back to the same hue.
LEFT_MARGIN = 58  # Pixels.
RIGHT_MARGIN = 18
BOTTOM_MARGIN = 26
MAX_DOTS = 50
LOG_SCALE_FROM = 10  # The ratio of the highest value to the lowest.
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # Text stays text, which is smaller and quicker to write.
    "svg.hashsalt": "report",
    "axes.edgecolor": "#aaaaaa",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e3e3e3",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


class Size(NamedTuple):
    """A chart's size in pixels, of which there are 100 to the inch."""

    width: int
    height: int


class Line(NamedTuple):
    label: str
    colour: str
    points: Points
    is_validation: bool  # Then each point gets a dot.
    dashed: bool = False


@dataclass
class Chart:
    title: str
    lines: Sequence[Line]
    marks: Sequence[Mark]
    last_step: int
    may_be_logarithmic: bool = True

    @property
    def logarithmic(self) -> bool:
        values = [point.value for line in self.lines for point in line.points]
        if not values or not self.may_be_logarithmic:
            return False
        return min(values) > 1 / LARGEST and max(values) > LOG_SCALE_FROM * min(values)

    @property
    def mark_kinds(self) -> list[str]:
        return sorted({mark.kind for mark in self.marks})


def colour_of(number: int) -> str:
    """Another one for each number."""
    if number < len(COLOURS):
        return COLOURS[number]
    lightness = 0.28 if number % 2 else 0.62
    channels = colorsys.hls_to_rgb(number * GOLDEN_TURN % 1, lightness, 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def as_svgs(charts: Sequence[Chart], size: Size) -> list[bytes]:
    """The charts without titles or legends.

    They take turns on one figure, since making axes takes longer than drawing on them.
    """
    import matplotlib

    svgs = []
    with matplotlib.rc_context(STYLE):
        axes = _new_axes(size, top_margin=10)
        for chart in charts:
            _plot(chart, axes)
            content = io.BytesIO()
            axes.figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
            svgs.append(content.getvalue())
    return svgs


def as_png(chart: Chart, size: Size) -> bytes:
    import matplotlib

    with matplotlib.rc_context(STYLE):
        axes = _new_axes(size, top_margin=32)
        _plot(chart, axes)
        axes.set_title(f"{chart.title} by update", loc="left")
        if chart.lines:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False)
        return to_png(axes.figure)


def _new_axes(size: Size, top_margin: int) -> Any:
    """Axes with fixed margins, so that the charts line up, and nothing is drawn twice to measure it."""
    from matplotlib.figure import Figure

    width = size.width - LEFT_MARGIN - RIGHT_MARGIN
    height = size.height - top_margin - BOTTOM_MARGIN
    figure = Figure((size.width / 100, size.height / 100))
    axes = figure.add_axes(
        (LEFT_MARGIN / size.width, BOTTOM_MARGIN / size.height, width / size.width, height / size.height)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_label_coords(0, 0)  # There are no labels, but matplotlib would measure every tick to place them.
    return axes


def _plot(chart: Chart, axes: Any) -> None:
    for earlier in [*axes.lines]:
        earlier.remove()
    for line in chart.lines:
        steps, values = zip(*line.points, strict=True)
        dotted = len(steps) == 1 or (line.is_validation and len(steps) <= MAX_DOTS)
        style = ("--" if line.dashed else "-") + ("o" if dotted else "")
        axes.plot(steps, values, style, color=line.colour, label=line.label, linewidth=1.2, markersize=3.5)
    _set_scales(chart, axes)
    for kind in chart.mark_kinds:
        _plot_marks(kind, [mark.step for mark in chart.marks if mark.kind == kind], axes)


def _set_scales(chart: Chart, axes: Any) -> None:
    from matplotlib import ticker

    axes.set_autoscaley_on(True)
    axes.relim()
    axes.set_yscale("log" if chart.logarithmic else "linear")
    if chart.logarithmic:
        low, high = axes.dataLim.intervaly
        multiples = (1, 2, 5) if high < 300 * low else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=7))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10)))
    axes.autoscale_view(scalex=False)
    axes.set_autoscaley_on(False)

    last_step = max(1, chart.last_step)
    axes.set_xlim(0, 1.02 * last_step)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=(1, 2, 5, 10), integer=True))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, place: _short(value))


def _plot_marks(kind: str, steps: list[int], axes: Any) -> None:
    """Plot events as one broken line, since there may be hundreds. Skips are common, so they are short."""
    height = 0.06 if kind == "skip" else 1.0
    across = [step for step in steps for _ in range(3)]
    up = [0.0, height, float("nan")] * len(steps)
    axes.plot(across, up, color=MARK_COLOURS[kind], label=kind, linewidth=0.8, transform=axes.get_xaxis_transform())


def _short(value: float) -> str:
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:.5g}M"
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:.5g}k"
    return f"{value:.5g}".replace("e-0", "e-")  # Or 2.05e-05 would not fit the margin.
