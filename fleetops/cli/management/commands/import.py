from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import base, traffic_files
from fleetops.fleets.catalogue import fleet_named
from fleetops.fleets.models import Fleet
from fleetops.invocation import command_line
from fleetops.sizing.hours import COUNTS
from fleetops.sizing.importing import Imported, import_traffic
from fleetops.sizing.reading import read_traffic
from fleetops.sizing.reading.span import in_words
from fleetops.times import stamp

YEARS = range(2000, 3000)


def beginning(text: str) -> datetime:
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text.strip())).year in YEARS:
            return time
    raise ArgumentTypeError(f"{text!r} is not a time like 2026-03-01 or 2026-03-01T09:00+01:00, from 2000 on")


class Command(base.SiteCommand):
    help = "Store traffic from files in a fleet's history: all of it or none, and nothing twice."
    example = "import chat monday.csv tuesday.jsonl.gz"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("fleet", metavar="FLEET")
        parser.add_argument(
            "files",
            metavar="FILE",
            type=Path,
            nargs="+",
            help="a request log, counts or rates, or an export of Grafana or Prometheus; several add up",
        )
        parser.add_argument(
            "--start",
            type=beginning,
            metavar="TIME",
            help="when traffic without dates began, in the fleet's time zone unless it says "
            "(default: the latest whole cycles that hold nothing)",
        )
        base.add_json(base.add_actor(parser))
        traffic_files.add_hints(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        fleet, start = fleet_named(options["fleet"]), options["start"]
        # Before the reading, which can take minutes.
        require(actor, Scope.DECIDE, fleet.id)
        if start:
            start = start.replace(tzinfo=start.tzinfo or ZoneInfo(fleet.time_zone)).astimezone(UTC)
        hints = traffic_files.hints_in(
            options, time_zone=fleet.time_zone, queue_target_s=fleet.decision_in_force().queue_target_s
        )
        report = _report(fleet, import_traffic(actor, fleet, read_traffic(options["files"], hints), start))
        if options["json"]:
            self.write_json(report)
            return
        for line in (*report["notes"], *_sentences(report)):
            self.stdout.write(line)
        for alert in report["alerts"].values():
            self.stdout.write(self.style.ERROR(f"ATTENTION: {alert}"))
        acting = ("--as", actor.username) if options["actor"] else ()
        self.stdout.write(f"For advice on its size: {command_line('advise', fleet.name, *acting)}")


def _report(fleet: Fleet, imported: Imported) -> dict[str, Any]:
    trace, stored = imported.trace, imported.stored
    return {
        "fleet": fleet.name,
        "from": stamp(trace.start),
        "until": stamp(trace.start + trace.span_s),
        "requests": round(trace.total),
        "known_s": stored.known_s.get(COUNTS, 0),
        "also": sorted(stored.known_s.keys() - {COUNTS}),
        "changed": stored.changed,
        "replaced_s": stored.replaced_s.get(COUNTS, 0),
        "replaced_requests": round(stored.replaced_requests),
        "notes": trace.notes,
        "alerts": fleet.alerts,
    }


def _sentences(report: dict[str, Any]) -> list[str]:
    what = ", ".join(report["also"]).replace("-", " ")
    if report["known_s"]:
        what = f"{report['requests']:,} requests over {in_words(report['known_s'])}" + (
            what and f" (with {what})"
        )
    period = f"from {report['from']} until {report['until']}"
    if not report["changed"]:
        return [f"Nothing is new: {report['fleet']} already has {what}, {period}."]
    said = [f"Stored for {report['fleet']}: {what}, {period}."]
    if report["replaced_s"]:
        said.append(
            f"For {in_words(report['replaced_s'])} of that, it replaces the {report['replaced_requests']:,} "
            "requests that were stored. To add files up, give them to one `import`."
        )
    return said
