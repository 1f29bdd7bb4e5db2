"""A fleet's published shapes side by side: the latest against the usual band, and weeks as a heat map."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from statistics import fmean, median, quantiles
from typing import Any

from django.db.models import Exists, OuterRef

from fleetops.record.figures import OWN_PEAK, TYPICAL_PEAK
from fleetops.record.visibility import Reader, VisibleEntry
from fleetops.sizing.models import Shape
from fleetops.thread import summaries
from fleetops.thread.charts import Label
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate
from fleetops.thread.pages.current_decision import CurrentDecision

MAX_ROWS, SHADES, MAX_SHADE_EXPONENT = 35, 6, 3
# With fewer earlier cycles than this there is no band, and up to ten it is their whole range.
MIN_CYCLES_FOR_BAND = 2
Values = Sequence[float | None]


@dataclass(frozen=True)
class PublishedShape:
    entry: VisibleEntry
    chart: dict[str, Any]
    demand: Values

    @classmethod
    def of(cls, entry: VisibleEntry) -> "PublishedShape | None":
        charts = entry.body.get("charts") if "window" in entry.body else None
        if charts and charts[0]["series"][0]["name"] == "Demand":
            return cls(entry, charts[0], charts[0]["series"][0]["values"])
        return None

    @property
    def began(self) -> datetime:
        return datetime.fromisoformat(self.entry.body["window"]["from"])

    @property
    def known(self) -> list[float]:
        return [each for each in self.demand if each is not None]

    @property
    def peak(self) -> float:
        return max(self.known)

    @property
    def mean(self) -> float:
        return fmean(self.known)

    @property
    def kind(self) -> tuple[str, float, str]:
        """Cycles of one kind can be compared."""
        scale = self.baseline["scale"] if self.baseline else self.chart["unit"]
        if scale == OWN_PEAK:
            scale = str(self.entry.seq)
        return scale, self.entry.body["cycle_s"], self.entry.body["time_zone"]

    @property
    def baseline(self) -> dict[str, Any] | None:
        return self.entry.body.get("baseline")

    def is_like(self, other: "PublishedShape") -> bool:
        """No demand is none in any unit."""
        return self.kind == other.kind or (not self.peak and self.kind[1:] == other.kind[1:])

    def in_unit_of(self, other: "PublishedShape") -> "PublishedShape":
        """Each shape in percent has its own 100%. Their indexes say how those compare."""
        ratio = self.baseline["index"] / other.baseline["index"] if self.baseline and other.baseline else 1
        demand = [each and float(f"{each * ratio:.3g}") for each in self.demand]
        unit = other.chart["unit"]
        if unit == OWN_PEAK:
            unit = f"% of the peak of {summaries.cycle_name(other.entry.body).removeprefix('from ')}"
        first, *rest = self.chart["series"]
        rest = rest if unit == self.chart["unit"] else []
        chart = self.chart | {"unit": unit, "series": [first | {"values": demand}, *rest]}
        return replace(self, chart=chart, demand=demand)

    def figure(self, name: str) -> float | None:
        return next((each["value"] for each in self.entry.body["figures"] if each["name"] == name), None)

    def along(self, times: Sequence[str]) -> Values:
        """A day of 23 or 25 hours is matched by the clock."""
        if len(times) == len(self.demand):
            return self.demand
        by_time = dict(zip(self.chart["x"], self.demand, strict=True))
        return [by_time.get(time) for time in times]


@dataclass(frozen=True)
class HeatMap:
    unit: str
    x_label: str
    rows: int
    columns: int
    # For each shade: its opacity, the most that it stands for, and its cells as a path.
    shades: list[tuple[str, str, str]]
    gaps: str
    x_labels: list[Label]
    y_labels: list[Label]


def shapes_of(
    reader: Reader, fleet_id: str, most: int, *, earliest: bool = False, **times: datetime
) -> list[VisibleEntry]:
    """The latest entry for each of a fleet's latest cycles. `times` filters by `began_at` and `ended_at`.

    A cycle whose latest entry the reader cannot read has none, since the earlier ones are known to be wrong.
    """
    readable = reader.readable().filter(entry=OuterRef("entry"), redacted_by=None)
    rows = Shape.objects.filter(Exists(readable), fleet=fleet_id, withdrawn=False, **times)
    rows = rows.select_related("entry__body").order_by("began_at" if earliest else "-began_at")
    return [reader.show(each.entry.body) for each in rows[:most]]


def comparable_shapes(entries: Sequence[VisibleEntry]) -> list[PublishedShape]:
    """Oldest first: those that can be compared with the latest, in its unit."""
    cycles = sorted(filter(None, map(PublishedShape.of, entries)), key=lambda each: each.began)
    current = [each for each in cycles if each.kind[1:] == cycles[-1].kind[1:]]
    if (latest := next((each for each in reversed(current) if each.peak), None)) is None:
        return current
    return [each.in_unit_of(latest) for each in current if each.is_like(latest)]


def latest_chart(cycles: Sequence[PublishedShape]) -> dict[str, Any]:
    *earlier, latest = cycles
    chart = latest.chart | {"title": f"Demand, {summaries.cycle_name(latest.entry.body)}"}
    if len(earlier) < MIN_CYCLES_FOR_BAND:
        return chart
    columns = zip(*(each.along(chart["x"]) for each in earlier), strict=True)
    lows, highs = zip(
        *(_usual_range([each for each in column if each is not None]) for column in columns), strict=True
    )
    band = [{"name": "Usual low", "values": lows}, {"name": "Usual high", "values": highs}]
    return chart | {"band": band, "band_name": f"Usual range in the previous {len(earlier)} cycles"}


def heat_map(cycles: Sequence[PublishedShape]) -> HeatMap:
    """A row for each cycle, the latest at the bottom. One with no shape is a row of gaps."""
    latest, length = cycles[-1], median(len(each.demand) for each in cycles)
    times = min(reversed(cycles), key=lambda each: abs(len(each.demand) - length)).chart["x"]
    back = {round((latest.began - each.began).total_seconds() / latest.kind[1]): each for each in cycles}
    rows = [back.get(each) for each in range(min(MAX_ROWS - 1, max(back)), -1, -1)]
    bounds = _shade_bounds([value for each in rows if each for value in each.known])
    cells: dict[int | None, str] = dict.fromkeys([None, *range(SHADES)], "")
    for y, cycle in enumerate(rows):
        values = cycle.along(times) if cycle else [None] * len(times)
        shades = [None if each is None else bisect_left(bounds, each) for each in values]
        x = 0
        for shade, run in groupby(shades):
            width = len(list(run))
            cells[shade] += f"M{x} {y}.5h{width}" if shade is None else f"M{x} {y}h{width}v1h-{width}z"
            x += width
    every = 7 if len(rows) > 14 else 2
    return HeatMap(
        unit=latest.chart["unit"],
        x_label=latest.chart["x_label"],
        rows=len(rows),
        columns=len(times),
        shades=[
            (
                f"{0.07 + 0.93 * (shade / (SHADES - 1)) ** 1.3:.2f}",
                summaries.number(float(f"{bounds[shade]:.3g}")),
                cells[shade],
            )
            for shade in range(SHADES)
        ],
        gaps=cells[None],
        x_labels=[
            Label("0", times[0], "start"),
            Label(f"{100 * (len(times) // 2) / len(times):.1f}", times[len(times) // 2]),
            Label("100", times[-1], "end"),
        ],
        y_labels=[
            Label(f"{100 * (y + 0.5) / len(rows):.1f}", _short_name(cycle))
            for y, cycle in enumerate(rows)
            if cycle and (len(rows) - 1 - y) % every == 0
        ],
    )


def _shade_bounds(values: list[float]) -> list[float]:
    """Closer together at the low end where a few spikes would leave all the rest one shade."""
    most = max(values) or 1
    power = min(
        max(1, -math.log2(median([each for each in values if each] or [most]) / most)), MAX_SHADE_EXPONENT
    )
    return [most * ((shade + 1) / SHADES) ** power for shade in range(SHADES)]


def _usual_range(values: list[float]) -> tuple[float | None, float | None]:
    if len(values) < 10:
        return min(values, default=None), max(values, default=None)
    deciles = quantiles(values, n=10, method="inclusive")
    return float(f"{deciles[0]:.3g}"), float(f"{deciles[-1]:.3g}")


def _short_name(cycle: PublishedShape) -> str:
    words = summaries.cycle_name(cycle.entry.body).removeprefix("from ").split()
    return words[-1] if cycle.kind[1] % 86400 else " ".join(words[:-1])


@dataclass(frozen=True)
class ShapeHistory:
    cycles: list[PublishedShape]
    latest: dict[str, Any] | None
    heat: HeatMap | None
    # Of the cycles' entries, oldest first.
    entries: list[AnnotatedEntry]

    @property
    def typical_of(self) -> int | None:
        """How many cycles set the 100% of the charts, if those are in percent of the typical peak."""
        scaled = [
            each.baseline for each in self.cycles if each.baseline and each.chart["unit"] == TYPICAL_PEAK
        ]
        return scaled[-1]["cycles"] if scaled else None


def review_of(reader: Reader, standing: CurrentDecision) -> ShapeHistory:
    cycles = comparable_shapes(shapes_of(reader, standing.fleet_id, MAX_ROWS))
    entries = annotate(reader, (each.entry for each in cycles))
    return ShapeHistory(
        cycles,
        latest_chart(cycles) if cycles else None,
        heat_map(cycles) if len(cycles) > 1 else None,
        list(entries.values()),
    )
