"""The decision in force for each fleet, as one reader may know it."""

from dataclasses import dataclass

from django.db.models import Max, OuterRef, Subquery

from fleetops.fleets.models import Decision, Fleet
from fleetops.record.models import Relation
from fleetops.record.reading import Reader, Shown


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


def standings(reader: Reader, name: str = "") -> list[Standing]:
    fleets = Fleet.objects.live().known_to(reader)
    latest = Decision.objects.filter(fleet=OuterRef("id")).order_by("-entry_id").values("entry_id")[:1]
    in_force = (fleets.filter(name=name) if name else fleets).values_list(Subquery(latest), flat=True)
    decisions = list(
        Decision.objects.filter(entry__in=list(in_force)).select_related("fleet").order_by("fleet__name")
    )
    later = latest_responses(reader, [decision.entry_id for decision in decisions])
    entries = reader.entries(
        [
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
        )
        for each in decisions
    ]


def is_in_force(reader: Reader, entry: Shown) -> bool:
    """Never said of a fleet that has gone private: its later decisions may be withheld."""
    known = Fleet.objects.live().known_to(reader)
    decision = entry.fleet_name and Decision.objects.filter(entry=entry.seq, fleet__in=known).first()
    return bool(
        decision and not Decision.objects.filter(fleet=decision.fleet_id, entry__gt=entry.seq).exists()
    )


def latest_responses(reader: Reader, seqs: list[int]) -> dict[str, dict[int, int]]:
    """For each of these entries, its latest correction and its latest outcome."""
    found: dict[str, dict[int, int]] = {Relation.CORRECTS: {}, Relation.CHECKS: {}}
    links = reader.links().filter(target__in=seqs, relation__in=list(found))
    for relation, target, source in links.values_list("relation", "target").annotate(Max("source")):
        found[relation][target] = source
    return found
