"""Turns a chart into the figures that a lesson may publish."""

from dataclasses import replace
from typing import Any

from fleetops import durations
from fleetops.dashboards.charts.panels import Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.errors import Refusal
from fleetops.record.figures import MAX_SERIES, SHAREABLE_UNITS, Chart, Figure, Level, Series, at_level
from fleetops.times import stamp


def publishable(panel: Panel, window: Window, level: str) -> dict[str, Any]:
    """Returns the `figures`, `charts` and `window` of an entry's body, as the fleet's level allows."""
    if panel.is_empty:
        raise Refusal("Nothing was measured for this chart in that time. Go back, and choose another range.")
    if level != Level.FULL and panel.unit not in SHAREABLE_UNITS:
        panel = _relative(panel)
    figures = []
    for line in panel.lines:
        highest = max((value for value in line.values if value is not None), default=None)
        name = panel.title if line.name == panel.title.lower() else f"{panel.title}, {line.name}"
        kind = "" if panel.unit == "s" else " mean"
        for what, value in (
            (f"overall{kind}", line.overall),
            (f"highest{kind} over {durations.describe(window.step_s, exact=True)}", highest),
        ):
            if value is not None:
                figures.append(Figure(f"{name}: {what}", _rounded(value), panel.unit, panel.source))
    lines = [*panel.lines, *panel.bounds]
    for bound in lines[MAX_SERIES:]:
        if (last := bound.values[-1]) is not None:
            figures.append(Figure(f"{panel.title}: {bound.name}", last, panel.unit, panel.source))
    series = [
        Series(each.name, [value and _rounded(value) for value in each.values]) for each in lines[:MAX_SERIES]
    ]
    times = [*map(window.label, window.edges[:-1])]
    chart = Chart(panel.title, panel.unit, panel.source, "Time, UTC", times, series)
    period = {"from": stamp(window.edges[0]), "until": stamp(window.edges[-1])}
    return {"window": period, **at_level(level, figures, [chart])}


def _relative(panel: Panel) -> Panel:
    """Rescales a panel to whole percents of its peak. Rounding helps to hide the counts behind them."""
    peak = max(value or 0 for line in panel.lines for value in line.values) or 1

    def scaled(value: float | None) -> float | None:
        return None if value is None else round(100 * value / peak)

    lines = [Line(each.name, [*map(scaled, each.values)], scaled(each.overall)) for each in panel.lines]
    return replace(panel, unit="% of peak", lines=lines)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
