"""The decision in force for each fleet, as one reader may know it."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import Max, OuterRef, Q, Subquery
from django.utils import timezone

from fleetops.fleets.models import Decision, Fleet
from fleetops.record.figures import Level
from fleetops.record.models import Relation
from fleetops.record.reading import Reader, Shown

SCHEDULED_SHOWN = 3


@dataclass(frozen=True)
class Standing:
    fleet_id: str
    name: str
    level: str
    # None where the decision is withheld from this reader.
    size: dict[str, int] | None
    decision: Shown
    configuration: Shown
    outcome: Shown | None
    corrected_by: int | None
    scheduled: list[Shown]


def standings(reader: Reader, name: str = "") -> list[Standing]:
    fleets, now = Fleet.objects.live().known_to(reader), timezone.now()
    latest = Decision.objects.filter(fleet=OuterRef("id")).in_force(now).values("entry_id")[:1]
    in_force = (fleets.filter(name=name) if name else fleets).values_list(Subquery(latest), flat=True)
    decisions = list(
        Decision.objects.filter(entry__in=list(in_force)).select_related("fleet").order_by("fleet__name")
    )
    later = latest_responses(reader, [decision.entry_id for decision in decisions])
    coming = dict(Decision.objects.scheduled(now).values_list("entry_id", "fleet_id"))
    entries = reader.entries(
        [
            *coming,
            *(seq for each in decisions for seq in (each.entry_id, each.fleet.configuration_id)),
            *later[Relation.CHECKS].values(),
        ]
    )
    return [
        Standing(
            fleet_id=each.fleet_id,
            name=each.fleet.name,
            level=each.fleet.level,
            size=each.size if entries[each.entry_id].fleet_name else None,
            decision=entries[each.entry_id],
            configuration=entries[each.fleet.configuration_id],
            outcome=entries.get(later[Relation.CHECKS].get(each.entry_id, 0)),
            corrected_by=later[Relation.CORRECTS].get(each.entry_id),
            scheduled=[
                entries[seq]
                for seq, fleet_id in coming.items()
                if fleet_id == each.fleet_id and entries[seq].body
            ][:SCHEDULED_SHOWN],
        )
        for each in decisions
    ]


def is_in_force(reader: Reader, entry: Shown) -> bool:
    """Never said of a fleet that has gone private: its later decisions may be withheld."""
    known = Fleet.objects.live().known_to(reader)
    decision = entry.fleet_name and Decision.objects.filter(entry=entry.seq, fleet__in=known).first()
    return bool(decision and decision == decision.fleet.decision_in_force())


def last_turn() -> datetime | None:
    """When a stranger last saw a decision begin or end with no new entry."""
    now = timezone.now()
    timed = Decision.objects.filter(timed=True, begins_at__lte=now).exclude(fleet__level=Level.PRIVATE)
    turns = timed.aggregate(began=Max("begins_at"), ended=Max("ends_at", filter=Q(ends_at__lte=now)))
    return max(filter(None, turns.values()), default=None)


def latest_responses(reader: Reader, seqs: list[int]) -> dict[str, dict[int, int]]:
    """For each of these entries, its latest correction and its latest outcome."""
    found: dict[str, dict[int, int]] = {Relation.CORRECTS: {}, Relation.CHECKS: {}}
    links = reader.links().filter(target__in=seqs, relation__in=list(found))
    for relation, target, source in links.values_list("relation", "target").annotate(Max("source")):
        found[relation][target] = source
    return found
