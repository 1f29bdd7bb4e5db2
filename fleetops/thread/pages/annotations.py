"""What has become of entries since they were written: corrections, a decision's state, and its outcome.

Whatever quotes an entry takes it from here, so that no page shows an entry without these.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from django.db.models import Max

from fleetops.fleets.models import Decision, Fleet
from fleetops.fleets.timeline import DecisionState, DecisionStatus
from fleetops.record.format import SITE
from fleetops.record.models import Body, Kind, Relation
from fleetops.record.visibility import Reader, VisibleEntry

MAX_OPINIONS = 5


@dataclass(frozen=True)
class AnnotatedEntry(VisibleEntry):
    corrected_by: int | None = None
    superseded_by: int | None = None
    # The rest is of decisions. A state is None where the reader may not know it.
    status: DecisionStatus | None = None
    # The site's measured outcome. Nothing that a person writes takes its place.
    outcome: "AnnotatedEntry | None" = None
    # Each person's latest outcome, oldest first.
    opinions: list["AnnotatedEntry"] = field(default_factory=list)


def annotate_one(reader: Reader, entry: VisibleEntry) -> AnnotatedEntry:
    return annotate(reader, [entry])[entry.seq]


def annotate(reader: Reader, entries: Iterable[VisibleEntry]) -> dict[int, AnnotatedEntry]:
    """By number, in a few queries however many there are."""
    shown = {each.seq: each for each in entries}
    decisions = [seq for seq, each in shown.items() if each.kind == Kind.DECISION and each.fleet_name]
    checks = _latest_outcomes(reader, decisions) if decisions else {}
    outcomes = (
        reader.entries(seq for by_author in checks.values() for seq in by_author.values()) if checks else {}
    )
    links = reader.links().filter(target__in=[*shown, *outcomes])
    later = links.filter(relation__in=[Relation.CORRECTS, Relation.SUPERSEDES]).values_list(
        "relation", "target"
    )
    latest = {(relation, target): source for relation, target, source in later.annotate(Max("source"))}
    found = {
        seq: AnnotatedEntry(
            **vars(each),
            corrected_by=latest.get((Relation.CORRECTS, seq)),
            superseded_by=latest.get((Relation.SUPERSEDES, seq)),
        )
        for seq, each in (shown | outcomes).items()
    }
    statuses = _statuses(reader, decisions) if decisions else {}
    for seq in decisions:
        by_author = {author: found[source] for author, source in checks.get(seq, {}).items()}
        # It is superseded here only if its successor has been redacted.
        outcome = by_author.pop(SITE, None)
        found[seq] = replace(
            found[seq],
            status=statuses.get(seq),
            outcome=outcome if outcome and not outcome.superseded_by else None,
            opinions=sorted(by_author.values(), key=lambda each: each.seq)[-MAX_OPINIONS:],
        )
    return {seq: found[seq] for seq in shown}


def _latest_outcomes(reader: Reader, decisions: list[int]) -> dict[int, dict[str, int]]:
    """For each decision, each author's latest outcome."""
    links = reader.links().filter(target__in=decisions, relation=Relation.CHECKS)
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for target, author, source in links.values_list("target", "source__author").annotate(Max("source")):
        found[target][author] = source
    return found


def _statuses(reader: Reader, seqs: list[int]) -> dict[int, DecisionStatus]:
    """None is given for a fleet that has gone private: its later decisions may be withheld."""
    known = Decision.objects.filter(entry__in=seqs, fleet__in=Fleet.objects.known_to(reader))
    statuses = known.select_related("fleet").statuses()
    others = Body.objects.filter(entry__in=[each.by for each in statuses.values() if each.by], public=False)
    withheld = {
        seq for seq, fleet_id in others.values_list("entry", "fleet_id") if fleet_id not in reader.held
    }
    # A withheld decision may have set the time at which another began again, or left.
    fleet_ids = {each.fleet_id for each in statuses if each.fleet_id not in reader.held}
    secretive = Decision.objects.filter(fleet__in=fleet_ids, timed=True, entry__body__public=False)
    hiding = set(secretive.values_list("fleet", flat=True))
    shown = {}
    for decision, status in statuses.items():
        if decision.fleet.removed_at and status.state in (DecisionState.IN_FORCE, DecisionState.SCHEDULED):
            status = DecisionStatus(DecisionState.ENDED, decision.fleet.removed_at)
        if status.by in withheld:
            status = DecisionStatus(status.state)
        if decision.fleet_id in hiding and status.at not in (decision.begins_at, decision.ends_at):
            status = replace(status, at=None)
        shown[decision.entry_id] = status
    return shown
