"""All of a fleet's charts for one window, and what happened in it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

from django.db.models import QuerySet

from fleetops.dashboards.charts.decisions import decided_in
from fleetops.dashboards.charts.observed import observed_panels
from fleetops.dashboards.charts.panels import Panel
from fleetops.dashboards.charts.routed import Steps, fleet_panels
from fleetops.dashboards.charts.window import Window
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.rollups import Totals
from fleetops.fleets.models import Fleet, ReplicaEvent
from fleetops.fleets.timeline import Period

EVENTS_SHOWN, REPLICAS_NAMED = 20, 3
DECISION, SCALING, EJECTION = "decision", "scaling", "ejection"
MARKED = (ReplicaEvent.Kind.DRAIN.value, ReplicaEvent.Kind.RESTART.value, ReplicaEvent.Kind.FAILURE.value)
# Enough to fill the list, though a large fleet drains many replicas at once.
REPLICA_EVENTS_READ = 2000


@dataclass(frozen=True)
class ChartEvent:
    at: datetime
    kind: str
    subject: str
    href: str
    why: str


class FleetCharts:
    def __init__(self, fleet: Fleet, window: Window) -> None:
        self._fleet, self._window, self._decided = fleet, window, decided_in(fleet, window)
        self._steps = Steps(
            rollups.totals_by_step(fleet.id, window.edges, window.source_s)
            if fleet.backend.metered_here
            else []
        )
        self.panels: list[Panel] = (
            fleet_panels(self._steps, self._decided)
            if fleet.backend.metered_here
            else observed_panels(fleet, window, self._decided)
        )

    @property
    def total(self) -> Totals | None:
        return None if self._steps.total.is_gap else self._steps.total

    def marks(self) -> dict[str, dict[int, int]]:
        """By kind and step, how many there were."""
        window = self._window
        marks = {kind: defaultdict[int, int](int) for kind in (SCALING, *MARKED, EJECTION, DECISION)}
        times = {DECISION: [each.begins for each in self._decided.begun]}
        if window.source_s == rollups.SAMPLES:
            times |= {kind: list(rows.values_list("at", flat=True)) for kind, rows in self._events().items()}
            events = list(self._replica_events().values_list("kind", "at"))
            times |= {kind: [at for its_kind, at in events if its_kind == kind] for kind in MARKED}
        for kind, own in times.items():
            for at in own:
                marks[kind][rollups.step_index(window.edges, at.timestamp())] += 1
        # Rollups count them for longer than their reasons are kept.
        for step, each in enumerate(self._steps.slices):
            counts = {SCALING: each.scalings, EJECTION: each.ejections, **each.replica_events}
            for kind, count in counts.items():
                if count and kind in marks and kind not in times:
                    marks[kind][step] = count
        return {kind: dict(own) for kind, own in marks.items()}

    def happenings(self) -> list[ChartEvent]:
        """The latest."""
        events = {kind: rows.order_by("-at")[:EVENTS_SHOWN] for kind, rows in self._events().items()}
        found = [*map(_of_decision, self._decided.begun[-EVENTS_SHOWN:])]
        for at, before, after, why in events[SCALING].values_list("at", "before", "after", "reason"):
            found.append(ChartEvent(at, SCALING, f"{before} to {after}", "", why))
        for at, replica_id, why in events[EJECTION].values_list("at", "replica", "reason"):
            found.append(ChartEvent(at, EJECTION, replica_id, self._page_of(replica_id), why))
        found += self._of_replicas()
        return sorted(found, key=lambda each: each.at, reverse=True)[:EVENTS_SHOWN]

    def _of_replicas(self) -> Iterator[ChartEvent]:
        """Many of a kind that came within a minute, for one reason, take one line."""
        latest = self._replica_events().order_by("-at")[:REPLICA_EVENTS_READ]
        for (kind, why, _), group in groupby(latest, lambda e: (e.kind, e.reason, e.at.timestamp() // 60)):
            alike = list(group)
            if len(alike) > REPLICAS_NAMED:
                yield ChartEvent(alike[-1].at, kind, f"{len(alike):,} replicas", "", why)
            else:
                yield from (
                    ChartEvent(e.at, kind, e.replica_id, self._page_of(e.replica_id), why) for e in alike
                )

    def _page_of(self, replica_id: str) -> str:
        return f"/dashboard/{self._fleet.name}/replicas/{replica_id}/"

    def _replica_events(self) -> QuerySet[ReplicaEvent]:
        return self._fleet.replica_events.filter(at__range=(self._window.begins, self._window.ends))

    def _events(self) -> dict[str, QuerySet[Any]]:
        during = {"at__gte": self._window.begins, "at__lte": self._window.ends}
        return {
            SCALING: self._fleet.scalings.filter(**during),
            EJECTION: self._fleet.ejections.filter(**during),
        }


def _of_decision(period: Period) -> ChartEvent:
    decision, seq = period.decision, period.decision.entry_id
    floor, ceiling = decision.floor, decision.ceiling
    size = f"Fixed at {floor}" if floor == ceiling else f"From {floor} to {ceiling}"
    until = f", until {decision.ends_at:%-d %b %H:%M} UTC" if decision.ends_at else ""
    back = " It is back in force, after a temporary decision." if period.resumes else ""
    return ChartEvent(period.begins, DECISION, f"entry {seq}", f"/entries/{seq}/", f"{size}{until}.{back}")
