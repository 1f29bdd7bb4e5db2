"""Lays out a page's charts on one time axis, for templates/dashboards/parts/charts.html."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import count

from fleetops import durations
from fleetops.dashboards.charts.panels import Panel
from fleetops.dashboards.charts.window import STEPS_S, Window
from fleetops.fleets.models import DAY_S
from fleetops.thread.charts import Label, Plot, plot

MAX_TICKS = 4
TICKS_S = (*STEPS_S, *(days * DAY_S for days in (14, 28, 56, 112)))
# With more events of a kind than this, their markers shrink to ticks at the top of the chart.
MAX_FULL_MARKERS = 8
GAP = "\N{EN DASH}"

# The number of events, by kind and by the index of a step.
Markers = Mapping[str, Mapping[int, int]]


@dataclass(frozen=True)
class LegendItem:
    name: str
    style: str
    # The figure for the whole window, and for dashboard.js, each step's figure, joined by "|".
    overall: str
    steps: str


@dataclass(frozen=True)
class DrawnPanel:
    panel: Panel
    plot: Plot
    # Each line's CSS class and SVG path.
    lines: list[tuple[str, str]]
    legend: list[LegendItem]


def chart_context(window: Window, panels: Sequence[Panel], markers: Markers) -> dict[str, object]:
    steps = len(window.edges) - 1
    return {
        "window": window,
        "charts": [*map(draw, panels)],
        "ticks": _ticks(window),
        "times": "|".join(map(window.label, window.edges[:-1])),
        "markers": _marker_paths(markers, steps),
        "marker_legend": [_marker_legend(kind, own, steps) for kind, own in markers.items()][::-1],
    }


def draw(panel: Panel) -> DrawnPanel:
    is_time, is_band, lines = panel.unit == "s", len(panel.bounds) == 2, [*panel.lines, *panel.bounds]
    # A chart of percentiles repeats a few bucket bounds many times.
    describe = cache(durations.describe if is_time else _abbreviate)
    styles = [f"line-{number}" for number in range(1, len(panel.lines) + 1)]
    if is_time and len(styles) == 3:
        styles = ["p50", "p95", "p99"]
    styles += ["band" if is_band else "target"] * len(panel.bounds)
    # Long times are plotted in the unit of their labels, so that gridlines fall on round minutes or hours.
    peak = max(value or 0 for line in lines for value in line.values) if is_time else 0
    unit = next((size for size, *_ in durations.WRITTEN_UNITS if peak > 5 / 3 * size), 1)
    columns = [[value and value / unit for value in line.values] for line in lines]
    plotted = plot(
        columns,
        columns[-2:] if is_band else (),
        word=lambda value: describe(value * unit),
        least_step=1 if panel.unit == "replicas" else 0,
    )
    legend = []
    for line, style in zip(lines, styles, strict=True):
        overall = line.values[-1] if line in panel.bounds else line.overall
        prefix = "" if line in panel.bounds or is_time else "mean "
        steps = "|".join([GAP if value is None else describe(value) for value in line.values])
        legend.append(
            LegendItem(line.name, style, GAP if overall is None else prefix + describe(overall), steps)
        )
    # The bounds are drawn first, so that they lie under the figures.
    return DrawnPanel(panel, plotted, list(zip(styles, plotted.paths, strict=True))[::-1], legend)


def _abbreviate(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{letter}"
    return f"{round(value, 4):.3g}"


def _ticks(window: Window) -> list[Label]:
    first, width_s = window.edges[0], window.step_s * (len(window.edges) - 1)
    every_s = next(each for each in TICKS_S if each >= max(window.step_s, width_s / (MAX_TICKS + 1)))
    pattern = "%-d %b" if every_s >= DAY_S else "%a %H:%M" if window.span_s > DAY_S else "%H:%M"
    labels = []
    for at in count(first // every_s * every_s, every_s):
        if (percent := 100 * (at - first) / width_s) > 96:
            break
        if percent > 3:
            labels.append(Label(f"{percent:.1f}", f"{datetime.fromtimestamp(at, UTC):{pattern}}"))
    return labels


def _marker_paths(markers: Markers, steps: int) -> list[tuple[str, str]]:
    """Returns an SVG path for each kind of event that occurred, in a box of 100 by 100."""
    paths = []
    for row, (kind, counts) in enumerate(markers.items()):
        stroke = "0V100" if len(counts) <= MAX_FULL_MARKERS else f"{row * 5}v5"
        if counts:
            paths.append((kind, "".join(f"M{100 * (step + 0.5) / steps:.1f} {stroke}" for step in counts)))
    return paths


def _marker_legend(kind: str, counts: Mapping[int, int], steps: int) -> LegendItem:
    by_step = "|".join(str(counts.get(step, 0)) for step in range(steps))
    return LegendItem(f"{kind}s", kind, str(sum(counts.values())), by_step)
