"""Adds to entries what happened after they were written: corrections, and a decision's state and outcomes.

Every page that quotes an entry gets it from here, so that none shows it without these.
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
    # The remaining fields are for decisions. The status is None if the reader may not know it.
    status: DecisionStatus | None = None
    # The site's measured outcome. A person's outcome never replaces it.
    outcome: "AnnotatedEntry | None" = None
    # Each person's latest outcome, oldest first.
    opinions: list["AnnotatedEntry"] = field(default_factory=list)


def annotate_one(reader: Reader, entry: VisibleEntry) -> AnnotatedEntry:
    return annotate(reader, [entry])[entry.seq]


def annotate(reader: Reader, entries: Iterable[VisibleEntry]) -> dict[int, AnnotatedEntry]:
    """Annotates entries in a fixed number of queries, and returns them by number."""
    shown = {each.seq: each for each in entries}
    decisions = [seq for seq, each in shown.items() if each.kind == Kind.DECISION and each.fleet_name]
    checks = _latest_outcomes(reader, decisions) if decisions else {}
    outcome_seqs = [seq for by_author in checks.values() for seq in by_author.values()]
    outcomes = reader.entries(outcome_seqs) if outcome_seqs else {}
    links = reader.links().filter(relation__in=[Relation.CORRECTS, Relation.SUPERSEDES])
    later = links.filter(target__in=[*shown, *outcomes]).values_list("relation", "target")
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
        # The site's latest readable outcome is superseded only if its successor was redacted.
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
    """The decisions' states. A fleet that has gone private gets none: its later decisions may be withheld."""
    known = Decision.objects.filter(entry__in=seqs, fleet__in=Fleet.objects.known_to(reader))
    statuses = known.select_related("fleet").statuses()
    others = Body.objects.filter(entry__in=[each.by for each in statuses.values() if each.by], public=False)
    withheld = {seq for seq, fleet in others.values_list("entry", "fleet_id") if fleet not in reader.granted}
    # A status's time may come from a withheld decision, which resumed or ended this one.
    fleet_ids = {each.fleet_id for each in statuses if each.fleet_id not in reader.granted}
    withheld_timed = Decision.objects.filter(fleet__in=fleet_ids, timed=True, entry__body__public=False)
    hidden_time_fleet_ids = set(withheld_timed.values_list("fleet", flat=True))
    shown = {}
    for decision, status in statuses.items():
        if decision.fleet.removed_at and status.state in (DecisionState.IN_FORCE, DecisionState.SCHEDULED):
            status = DecisionStatus(DecisionState.ENDED, decision.fleet.removed_at)
        if status.by in withheld:
            status = DecisionStatus(status.state)
        is_own_time = status.at in (decision.begins_at, decision.ends_at)
        if decision.fleet_id in hidden_time_fleet_ids and not is_own_time:
            status = replace(status, at=None)
        shown[decision.entry_id] = status
    return shown
