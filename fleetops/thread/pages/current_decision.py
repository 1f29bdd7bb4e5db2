"""Each fleet's decision in force and its upcoming sizes, as far as one reader may know them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from fleetops.fleets.models import Decision, Fleet
from fleetops.fleets.timeline import Period, Timeline
from fleetops.record.figures import Level
from fleetops.record.visibility import Reader
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate


@dataclass(frozen=True)
class UpcomingSize:
    """A scheduled change of size. A field is None if a withheld decision sets it."""

    decision: AnnotatedEntry
    size: dict[str, int] | None
    begins: datetime | None
    ends: datetime | None
    # Whether the decision was in force before, and resumes when a temporary one ends.
    resumes: bool


@dataclass(frozen=True)
class CurrentDecision:
    fleet_id: str
    name: str
    level: str
    # None where the decision is withheld from this reader.
    size: dict[str, int] | None
    # When a temporary decision ends, if the reader may know.
    ends: datetime | None
    decision: AnnotatedEntry
    configuration: AnnotatedEntry
    upcoming: list[UpcomingSize]

    @property
    def outcome(self) -> AnnotatedEntry | None:
        return self.decision.outcome

    @property
    def scheduled(self) -> list[AnnotatedEntry]:
        return [each.decision for each in self.upcoming if not each.resumes]


def current_decisions(reader: Reader, name: str = "") -> list[CurrentDecision]:
    known = Fleet.objects.live().known_to(reader)
    fleets = list((known.filter(name=name) if name else known).only("name", "level", "configuration"))
    timelines = Decision.objects.timelines([fleet.id for fleet in fleets])
    seqs = [each.entry_id for timeline in timelines.values() for each in timeline.decisions]
    entries = annotate(reader, reader.entries([*seqs, *(each.configuration_id for each in fleets)]).values())
    return [_current_decision(fleet, timelines[fleet.id], entries) for fleet in fleets]


def last_scheduled_change() -> datetime | None:
    """When a public fleet's decision last began or ended by the clock, with no new entry."""
    return Decision.objects.exclude(fleet__level=Level.PRIVATE).last_change()


def _current_decision(
    fleet: Fleet, timeline: Timeline, entries: Mapping[int, AnnotatedEntry]
) -> CurrentDecision:
    decision = timeline.in_force
    # A redacted entry keeps its fleet's name, and its size stays on the record.
    readable = bool(entries[decision.entry_id].fleet_name)
    return CurrentDecision(
        fleet_id=fleet.id,
        name=fleet.name,
        level=fleet.level,
        size=decision.size if readable else None,
        ends=_end_of(timeline.present, timeline, entries),
        decision=entries[decision.entry_id],
        configuration=entries[fleet.configuration_id],
        upcoming=list(_upcoming_sizes(timeline, entries)),
    )


def _upcoming_sizes(timeline: Timeline, entries: Mapping[int, AnnotatedEntry]) -> Iterator[UpcomingSize]:
    before = timeline.in_force
    for period in timeline.to_come:
        decision, entry = period.decision, entries[period.decision.entry_id]
        timed_by = entries[before.entry_id] if period.resumes else entry
        yield UpcomingSize(
            entry,
            size=decision.size if entry.fleet_name else None,
            begins=period.begins if timed_by.fleet_name else None,
            ends=_end_of(period, timeline, entries),
            resumes=period.resumes,
        )
        before = decision


def _end_of(period: Period, timeline: Timeline, entries: Mapping[int, AnnotatedEntry]) -> datetime | None:
    """When a temporary decision's period ends, which a scheduled decision may bring forward."""
    if not (decision := period.decision).ends_at:
        return None
    set_by = timeline.at(period.ends) if period.ends < decision.ends_at else None
    readable = all(entries[each.entry_id].fleet_name for each in (decision, set_by) if each)
    return period.ends if readable else None
