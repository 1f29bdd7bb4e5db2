"""Publishes the cold starts that were imported or polled, and supersedes those whose import has changed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from fleetops.fleets.cold_starts import LATEST_STARTS, QUIET_FOR, charts_of, has_shifted, times_of
from fleetops.fleets.models import Alert, Fleet
from fleetops.fleets.setups import configurations_of, setups_of
from fleetops.record import log
from fleetops.record.figures import MAX_POINTS, Figure, at_level
from fleetops.record.models import Body, Entry, Kind, Relation
from fleetops.sizing import changes
from fleetops.sizing.models import Prometheus, Withdrawal
from fleetops.sizing.prometheus.pieces import PERIODS_READ_AGAIN, period_s
from fleetops.sizing.prometheus.polling import SILENT_PERIODS
from fleetops.sizing.stored_starts import Origin, Start, stored_starts
from fleetops.times import rfc3339

# The key in `Fleet.published_starts` that says what has been read.
READ = "stored"
ORIGINS = {
    Origin.IMPORTED: "These starts come from imported files.",
    Origin.POLLED: "These starts come from the fleet's Prometheus.",
    Origin.UNKNOWN: "These starts come from imported files or from the fleet's Prometheus.",
}
MERGED = "Starts that ended in the same interval of that source count as one, with their mean time."
ON_RECORD = "The configuration cited is the one that the record had when the last of them ended."
ASSUMED = "Starts from before the fleet was added to this site are assumed to be of its first configuration."


def publish_stored_starts(fleet: Fleet, now: datetime) -> None:
    """This runs every few seconds, so it reads all the stored hours only when old ones may have changed."""
    if not (fleet.hours.exists() or fleet.imports.exists()):
        return
    settled = None
    if source := Prometheus.objects.filter(fleet=fleet).first():
        period = timedelta(seconds=period_s(source))
        if source.polled_until < now - SILENT_PERIODS * period and Alert.CANNOT_POLL not in fleet.alerts:
            # A backfill is under way.
            return
        settled = source.polled_until - PERIODS_READ_AGAIN * period
    fleet.refresh_from_db(fields=["published_starts"])
    read, state = fleet.published_starts.get(READ, {}), _state(fleet, settled)
    if read == state:
        return
    since = datetime.fromisoformat(read["settled"]) if read.get("settled") else None
    only_polled = bool(since and read["past"] == _state(fleet, since)["past"])

    def counts(start: Start) -> bool:
        if start.origin == Origin.POLLED:
            return not settled or start.at < settled
        return not only_polled

    starts = []
    if not only_polled or any(map(counts, stored_starts(fleet, since))):
        starts = list(islice(filter(counts, stored_starts(fleet)), MAX_POINTS if only_polled else None))[::-1]
    with log.appending():
        fleet.refresh_from_db()
        if _state(fleet, settled)["past"] != state["past"]:
            # An import or a withdrawal came while the hours were being read. The next pass has it.
            return
        if starts or not only_polled:
            _Publisher(fleet, now).publish(starts, [Origin.POLLED] if only_polled else list(Origin))
        Fleet.objects.filter(id=fleet.id).update(published_starts=fleet.published_starts | {READ: state})


def _state(fleet: Fleet, settled: datetime | None) -> dict[str, Any]:
    """`past` changes with an import, a withdrawal, or a backfill of hours before `settled`."""
    hours = fleet.hours.filter(started_at__lt=settled) if settled else fleet.hours
    return {
        "version": changes.version(fleet),
        "settled": settled and settled.isoformat(),
        "past": [
            fleet.imports.count(),
            Withdrawal.objects.filter(source__fleet=fleet).count(),
            hours.count(),
        ],
    }


class _Publisher:
    """Compares stored starts with the fleet's entries. Use it while appending."""

    def __init__(self, fleet: Fleet, now: datetime) -> None:
        self._fleet, self._now, self._configurations = fleet, now, configurations_of(fleet)
        self._setups = setups_of({each.seq: each.content for each in self._configurations})
        self._rows = Body.objects.filter(fleet_id=fleet.id, kind=Kind.COLD_START)

    def publish(self, starts: Sequence[Start], origins: Sequence[Origin]) -> None:
        """`starts` are oldest first. Each origin and setup has entries of its own."""
        stored, entries = defaultdict(list), defaultdict(list)
        for start in starts:
            stored[start.origin, self._setups[self._configuration_at(start.at)]].append(start)
        standing = self._rows.exclude(backlinks__relation=Relation.SUPERSEDES).select_related("entry")
        for entry in (row.entry for row in standing.order_by("entry_id")):
            if "window" in entry.content:
                entries[entry.content["start"], self._setups[entry.content["cites"][0]]].append(entry)
        imports_are_behind = self._imports_are_behind()
        for group in sorted({*stored, *entries}, key=lambda group: group[::-1]):
            if (origin := Origin(group[0])) not in origins:
                continue
            if origin == Origin.POLLED:
                self._publish_polled(stored[group], entries[group])
            elif not imports_are_behind:
                self._publish_imported(origin, stored[group], entries[group])

    def _publish_polled(self, starts: Sequence[Start], entries: Sequence[Entry]) -> None:
        """When they are first known, and when they shift, as for the starts that the site measures."""
        if not entries:
            self._append(starts[-MAX_POINTS:])
            return
        last, before_s = entries[-1], entries[-1].content["figures"][0]["value"]
        later = [each for each in starts if each.at >= _window(last)[1]][-LATEST_STARTS:]
        if later and has_shifted(before_s, _seconds(later)) and self._now - last.time >= QUIET_FOR:
            self._append(later, f"The median was {before_s:g} s when it was last published.")

    def _publish_imported(self, origin: Origin, starts: Sequence[Start], entries: Sequence[Entry]) -> None:
        wrong = [each for each in entries if not _agrees(each, starts)]
        seqs, latest = [each.seq for each in wrong], starts[-MAX_POINTS:]
        if not wrong:
            if latest and not any(_window(each) == _span(latest) for each in entries):
                self._append(latest)
            return
        withdrawals = Withdrawal.objects.filter(source__fleet=self._fleet, withdrawn_at__gte=wrong[0].time)
        why = "An import was withdrawn." if withdrawals.exists() else "The stored starts have changed."
        if latest:
            self._append(latest, f"{why} These figures replace the earlier ones.", seqs)
        else:
            details = {"start": origin.value, "cites": wrong[-1].content["cites"], "supersedes": seqs}
            text = f"{why} None of the starts that the earlier figures came from is left."
            log.append(self._fleet.draft(Kind.COLD_START, details | {"figures": [], "charts": []}, text=text))

    def _append(self, starts: Sequence[Start], remark: str = "", supersedes: Sequence[int] = ()) -> None:
        seconds, (since, until) = _seconds(starts), _span(starts)
        figures = [
            *times_of(seconds, "imported"),
            Figure("Completed, at least", len(seconds), "starts", "imported"),
        ]
        first, cited = self._configurations[0], self._configuration_at(starts[-1].at)
        details = {
            **at_level(self._fleet.level, figures, charts_of(seconds, "imported")),
            "start": starts[0].origin.value,
            "window": {"from": rfc3339(since), "until": rfc3339(until)},
            "predates_fleet": since < first.time,
            "cites": [cited],
            "supersedes": list(supersedes),
        }
        sentences = [remark, ORIGINS[starts[0].origin], MERGED]
        sentences += [ON_RECORD if until > first.time else "", ASSUMED if since < first.time else ""]
        log.append(self._fleet.draft(Kind.COLD_START, details, text=" ".join(filter(None, sentences))))

    def _configuration_at(self, moment: datetime) -> int:
        later = bisect_right(self._configurations, moment, key=lambda each: each.time)
        return self._configurations[max(0, later - 1)].seq

    def _imports_are_behind(self) -> bool:
        """Entries that a restore caught up may rest on imports or withdrawals that the backup lacks."""
        restores = Entry.objects.filter(body__kind=Kind.RESTORE, body__redacted_by=None)
        if (restore := restores.order_by("seq").last()) is None:
            return False
        caught_up = self._rows.filter(entry__gt=restore.content["backup"]["seq"], entry__lt=restore.seq)
        return caught_up.exists() and not (
            self._fleet.imports.filter(imported_at__gte=restore.time).exists()
            or Withdrawal.objects.filter(source__fleet=self._fleet, withdrawn_at__gte=restore.time).exists()
        )


def _agrees(entry: Entry, starts: Sequence[Start]) -> bool:
    """Whether it gives just the starts that are stored for its window."""
    (since, until), body = _window(entry), entry.content
    stated = body["charts"][0]["series"][0]["values"] if body["charts"] else [body["figures"][0]["value"]]
    return bool(stated == _seconds(each for each in starts if since <= each.at < until))


def _window(entry: Entry) -> tuple[datetime, datetime]:
    window = entry.content["window"]
    return datetime.fromisoformat(window["from"]), datetime.fromisoformat(window["until"])


def _span(starts: Sequence[Start]) -> tuple[datetime, datetime]:
    return starts[0].at, starts[-1].at + timedelta(seconds=1)


def _seconds(starts: Iterable[Start]) -> list[float]:
    return [each.seconds for each in starts]
