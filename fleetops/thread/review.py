"""A fleet's latest shapes, as its page draws them.

All of it comes from entries that the reader may read, so it changes only with the head, and exports too.
"""

from dataclasses import dataclass
from typing import Any

from fleetops.record.figures import TYPICAL_PEAK
from fleetops.record.visibility import Reader
from fleetops.thread.pages import shapes as charting
from fleetops.thread.pages.annotations import Annotated, annotate
from fleetops.thread.pages.current_decision import Standing
from fleetops.thread.pages.shapes import Cycle, HeatMap, shapes_of


@dataclass(frozen=True)
class Review:
    cycles: list[Cycle]
    latest: dict[str, Any] | None
    heat: HeatMap | None
    # Of the cycles' entries, oldest first.
    entries: list[Annotated]

    @property
    def typical_of(self) -> int | None:
        """How many cycles set the 100% of the charts, if those are in percent of the typical peak."""
        scaled = [
            each.baseline for each in self.cycles if each.baseline and each.chart["unit"] == TYPICAL_PEAK
        ]
        return scaled[-1]["cycles"] if scaled else None


def review_of(reader: Reader, standing: Standing) -> Review:
    cycles = charting.alike(shapes_of(reader, standing.fleet_id, charting.ROWS))
    entries = annotate(reader, (each.entry for each in cycles))
    return Review(
        cycles,
        charting.latest_chart(cycles) if cycles else None,
        charting.heat_map(cycles) if len(cycles) > 1 else None,
        list(entries.values()),
    )
