"""How a fleet's sizing stands: its shapes, its track record, and whether the decision in force is stale.

All of it comes from entries that the reader may read, so it changes only with the head, and exports too.
"""

from dataclasses import dataclass
from typing import Any

from django.db.models import Max

from fleetops.record.figures import TYPICAL_PEAK
from fleetops.record.models import Relation
from fleetops.record.reading import Reader, Shown
from fleetops.thread import cycles as charting
from fleetops.thread.cycles import Cycle, HeatMap, shapes_of
from fleetops.thread.stale import Reason, stale_reasons
from fleetops.thread.standing import Standing

OUTCOMES_SHOWN = 8


@dataclass(frozen=True)
class Review:
    cycles: list[Cycle]
    latest: dict[str, Any] | None
    heat: HeatMap | None
    # Each decision's latest, newest first.
    outcomes: list[Shown]
    stale: list[Reason]

    @property
    def typical_of(self) -> int | None:
        """How many cycles set the 100% of the charts, if those are in percent of the typical peak."""
        scaled = [
            each.baseline for each in self.cycles if each.baseline and each.chart["unit"] == TYPICAL_PEAK
        ]
        return scaled[-1]["cycles"] if scaled else None

    @property
    def judged(self) -> int:
        return sum(each.body["verdict"] != "unclear" for each in self.outcomes)

    @property
    def right(self) -> int:
        return sum(each.body["verdict"] == "right" for each in self.outcomes)


def review_of(reader: Reader, standing: Standing) -> Review:
    cycles = charting.alike(shapes_of(reader, standing.fleet_id, charting.ROWS))
    checks = reader.links().filter(relation=Relation.CHECKS, source__fleet_id=standing.fleet_id)
    latest = checks.values_list("target").annotate(last=Max("source")).order_by("-target")[:OUTCOMES_SHOWN]
    outcomes = reader.entries(seqs := [seq for _, seq in latest])
    return Review(
        cycles,
        charting.latest_chart(cycles) if cycles else None,
        charting.heat_map(cycles) if len(cycles) > 1 else None,
        [outcomes[seq] for seq in seqs if outcomes[seq].body],
        stale_reasons(reader, standing),
    )
