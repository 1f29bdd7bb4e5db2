"""What the autoscaler needs from the database, read for all fleets at once."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from django.db.models import OuterRef, Subquery
from django.utils import timezone

from fleetops.fleets.models import Decision, Fleet, Replica, Scaling

STARTS_LEARNED = 20


@dataclass(frozen=True)
class History:
    fleet_id: str
    decision: Decision
    scheduled: list[Decision]
    last_change: Scaling | None
    last_started: str | None

    def cold_starts(self, ready: int) -> list[float]:
        return _cold_starts(self.fleet_id, self.last_started, ready) if self.last_started else []


def histories_of(fleet_ids: Collection[str]) -> dict[str, History]:
    now, own = timezone.now(), {"fleet": OuterRef("id")}
    latest = (
        Decision.objects.filter(**own).in_force(now),
        Scaling.objects.filter(**own).order_by("-id"),
        Replica.objects.filter(**own).started(),
    )
    fleets = Fleet.objects.filter(id__in=fleet_ids)
    rows = list(fleets.values_list("id", *(Subquery(each.values("pk")[:1]) for each in latest)))
    decisions = Decision.objects.in_bulk([row[1] for row in rows])
    changes = Scaling.objects.in_bulk([row[2] for row in rows])
    scheduled = defaultdict(list)
    for each in Decision.objects.scheduled(now):
        scheduled[each.fleet_id].append(each)
    return {
        fleet_id: History(fleet_id, decisions[decision], scheduled[fleet_id], changes.get(change), started)
        for fleet_id, decision, change, started in rows
    }


@lru_cache(4096)
def _cold_starts(fleet_id: str, *_signs_of_a_new_one: object) -> list[float]:
    measured = Replica.objects.filter(fleet=fleet_id).started()
    return [each or 0 for each in measured.values_list("cold_start_s", flat=True)[:STARTS_LEARNED]]
