"""What the autoscaler needs from the database, read for all fleets at once."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from django.db.models import OuterRef, Subquery

from fleetops.fleets.models import Decision, Fleet, Replica, Scaling
from fleetops.fleets.timeline import Timeline

STARTS_LEARNED = 20


@dataclass(frozen=True)
class History:
    fleet_id: str
    timeline: Timeline
    last_change: Scaling | None
    last_started: str | None

    @property
    def decision(self) -> Decision:
        return self.timeline.in_force

    def cold_starts(self, setup: str, ready: int) -> list[float]:
        """Only of replicas with that setup: another model's say nothing about the next start."""
        return _cold_starts(self.fleet_id, setup, self.last_started, ready) if self.last_started else []


def histories_of(fleet_ids: Collection[str]) -> dict[str, History]:
    own = {"fleet": OuterRef("id")}
    latest = (
        Scaling.objects.filter(**own).order_by("-id"),
        Replica.objects.filter(**own).started(),
    )
    fleets = Fleet.objects.filter(id__in=fleet_ids)
    rows = list(fleets.values_list("id", *(Subquery(each.values("pk")[:1]) for each in latest)))
    timelines = Decision.objects.timelines(fleet_ids)
    changes = Scaling.objects.in_bulk([row[1] for row in rows])
    return {
        fleet_id: History(fleet_id, timelines[fleet_id], changes.get(change), started)
        for fleet_id, change, started in rows
    }


@lru_cache(4096)
def _cold_starts(fleet_id: str, setup: str, *_signs_of_a_new_one: object) -> list[float]:
    measured = Replica.objects.filter(fleet=fleet_id, setup=setup).started()
    return [each or 0 for each in measured.values_list("cold_start_s", flat=True)[:STARTS_LEARNED]]
