"""Laying charts out on one time axis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count

from fleetops.dashboards.charts.panels import Panel
from fleetops.dashboards.charts.window import STEPS_S, Window
from fleetops.fleets.models import DAY_S
from fleetops.thread.charts import Label, Plot, plot

MOST_TICKS = 4
TICKS_S = (*STEPS_S, *(days * DAY_S for days in (14, 28, 56, 112)))
# With more of a kind than this, its marks are only ticks at the top.
MOST_LONG_MARKS = 8
GAP = "\N{EN DASH}"


@dataclass(frozen=True)
class LegendItem:
    """Of one line: its figure for the whole window, and for dashboard.js, that of each step."""

    name: str
    style: str
    overall: str
    steps: str


@dataclass(frozen=True)
class Drawn:
    panel: Panel
    plot: Plot
    lines: list[tuple[str, str]]
    keys: list[LegendItem]


@lru_cache(4096)
def seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if 0 < value < 1 else f"{amount(value)} s" if value else "0"


def amount(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{letter}"
    return f"{round(value, 4):.3g}"


def draw(panel: Panel) -> Drawn:
    word: Callable[[float], str] = seconds if panel.unit == "s" else amount
    is_band = len(panel.bounds) == 2
    styles = (
        ["p50", "p95", "p99"]
        if len(panel.lines) == 3 and panel.unit == "s"
        else [f"line-{n}" for n in range(1, len(panel.lines) + 1)]
    )
    styles += ["band" if is_band else "target"] * len(panel.bounds)
    every = [*panel.lines, *panel.bounds]
    laid = plot(
        [each.values for each in every],
        [each.values for each in panel.bounds] * is_band,
        word=word,
        least_step=panel.unit == "replicas",
    )
    keys = []
    for line, style in zip(every, styles, strict=True):
        overall = line.values[-1] if line in panel.bounds else line.overall
        kind = "" if line in panel.bounds or panel.unit == "s" else "mean "
        steps = "|".join([GAP if value is None else word(value) for value in line.values])
        keys.append(LegendItem(line.name, style, GAP if overall is None else kind + word(overall), steps))
    # The bounds first, so that they lie under the figures.
    return Drawn(panel, laid, list(zip(styles, laid.paths, strict=True))[::-1], keys)


def ticks(window: Window) -> list[Label]:
    first, width_s = window.edges[0], window.step_s * (len(window.edges) - 1)
    every_s = next(each for each in TICKS_S if each >= max(window.step_s, width_s / (MOST_TICKS + 1)))
    labels = []
    for at in count(first // every_s * every_s, every_s):
        if (percent := 100 * (at - first) / width_s) > 96:
            break
        if percent > 3:
            pattern = "%-d %b" if every_s >= DAY_S else "%a %H:%M" if window.span_s > DAY_S else "%H:%M"
            labels.append(Label(f"{percent:.1f}", f"{datetime.fromtimestamp(at, UTC):{pattern}}"))
    return labels


def mark_paths(marks: Mapping[str, Mapping[int, int]], steps: int) -> list[tuple[str, str]]:
    """In a box of 100 by 100."""
    paths = []
    for row, (kind, counts) in enumerate(marks.items()):
        reach = "0V100" if len(counts) <= MOST_LONG_MARKS else f"{row * 5}v5"
        if counts:
            paths.append((kind, "".join(f"M{100 * (step + 0.5) / steps:.1f} {reach}" for step in counts)))
    return paths


def mark_keys(marks: Mapping[str, Mapping[int, int]], steps: int) -> Sequence[LegendItem]:
    return [
        LegendItem(
            f"{kind}s",
            kind,
            str(sum(counts.values())),
            "|".join(str(counts.get(step, 0)) for step in range(steps)),
        )
        for kind, counts in reversed(list(marks.items()))
    ]


def context_of(
    window: Window, panels: Sequence[Panel], marks: Mapping[str, Mapping[int, int]]
) -> dict[str, object]:
    """For dashboards/parts/charts.html."""
    steps = len(window.edges) - 1
    return {
        "window": window,
        "charts": [*map(draw, panels)],
        "ticks": ticks(window),
        "times": "|".join(map(window.label, window.edges[:-1])),
        "marks": mark_paths(marks, steps),
        "mark_keys": mark_keys(marks, steps),
    }
