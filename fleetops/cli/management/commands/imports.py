"""`fleetops imports`: lists a fleet's imports, or withdraws one."""

from argparse import ArgumentParser
from typing import Any

from django.db.models import Exists, OuterRef

from fleetops.access.models import Scope, User
from fleetops.access.permissions import permitted_fleets, require
from fleetops.cli import base
from fleetops.cli.flags import imports as import_flags
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.models import Fleet
from fleetops.sizing.models import Import, Layer, RevisionReason
from fleetops.sizing.shapes.publisher import forecast
from fleetops.sizing.traffic.imports import withdraw
from fleetops.sizing.traffic.validation import amount
from fleetops.times import rfc3339, rfc3339_or_none

HEADINGS = ("IMPORT", "STATE", "FROM", "UNTIL", "REQUESTS", "BY", "AT", "FILES")
FILES_SHOWN = 3
UNLISTED = "(imported or polled before imports were listed)"


class Command(base.SiteCommand):
    help = "List a fleet's imports, or withdraw one, which brings back the traffic that it replaced."
    example = """
        imports list chat
        imports withdraw chat 3 --why "It was another fleet's log."
        imports withdraw chat 1 --from 2026-03-01 --until 2026-03-02 --why "A load test." --dry-run
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        listing = base.add_subcommand(actions, "list", "list a fleet's imports, and their withdrawals")
        undo = base.add_subcommand(actions, "withdraw", "delete an import's traffic, and correct the record")
        for each in (listing, undo):
            each.add_argument("fleet", metavar="FLEET")
            base.add_json(each)
        undo.add_argument("number", metavar="N", type=int, help="the import's number in the list")
        undo.add_argument(
            "--why", metavar="TEXT", required=True, help="the reason, for the list and the audit log"
        )
        for flag, name in (("--from", "since"), ("--until", "until")):
            undo.add_argument(
                flag,
                dest=name,
                type=import_flags.moment,
                metavar="TIME",
                help=f"withdraw only the traffic {flag[2:]} this time; the default zone is the fleet's",
            )
        undo.add_argument("--dry-run", action="store_true", help="only say what would change")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        getattr(self, f"_{options['action']}")(actor, fleet_named(options["fleet"]), options)

    def _list(self, actor: User, fleet: Fleet, options: dict[str, Any]) -> None:
        require(
            actor,
            Scope.DECIDE if fleet.id in permitted_fleets(actor, Scope.DECIDE) else Scope.METRICS,
            fleet.id,
        )
        rows = fleet.imports.annotate(left=Exists(Layer.objects.filter(source=OuterRef("id"))))
        imports = [
            _to_json(each, left=each.left) for each in rows.prefetch_related("withdrawals").order_by("id")
        ]
        if options["json"] or not imports:
            self.write_list("imports", imports, as_json=options["json"])
            return
        self.write_table([HEADINGS, *map(_row, imports)])
        for each in imports:
            for withdrawal in each["withdrawals"]:
                whole = (withdrawal["from"], withdrawal["until"]) == (each["from"], each["until"])
                part = "" if whole else f", from {withdrawal['from']} until {withdrawal['until']},"
                why = " ".join(withdrawal["why"].split())
                self.stdout.write(
                    f"{withdrawal['by']} withdrew import {each['import']}{part} at {withdrawal['at']}: {why}"
                )

    def _withdraw(self, actor: User, fleet: Fleet, options: dict[str, Any]) -> None:
        since, until = (import_flags.in_zone_of(fleet, options[name]) for name in ("since", "until"))
        number, dry_run = options["number"], options["dry_run"]
        removal = withdraw(actor, fleet, number, options["why"], since=since, until=until, dry_run=dry_run)
        report: dict[str, Any] = {
            "fleet": fleet.name,
            "import": number,
            "from": rfc3339(removal.since),
            "until": rfc3339(removal.until),
            "requests": round(removal.removed_requests),
            "restored_requests": round(removal.restored_requests),
            "changed": bool(removal.edit.hours),
            "dry_run": dry_run,
        }
        if dry_run:
            report["would_publish"] = forecast(fleet, removal.edit, RevisionReason.WITHDRAWAL)
        if options["json"]:
            self.write_json(report)
        else:
            self.stdout.write("\n".join(_sentences(fleet, report)))


def _to_json(source: Import, *, left: bool) -> dict[str, Any]:
    withdrawals = sorted(source.withdrawals.all(), key=lambda each: each.id)
    return {
        "import": source.number,
        "state": "stored" if not withdrawals else "partly withdrawn" if left else "withdrawn",
        "from": rfc3339(source.began_at),
        "until": rfc3339(source.ended_at),
        "requests": round(source.requests),
        "series": source.series,
        "by": source.author or None,
        "at": rfc3339_or_none(source.imported_at),
        "files": source.files,
        "withdrawals": [
            {
                "from": rfc3339(each.began_at),
                "until": rfc3339(each.ended_at),
                "by": each.author,
                "at": rfc3339(each.withdrawn_at),
                "why": each.reason,
            }
            for each in withdrawals
        ],
    }


def _row(listed: dict[str, Any]) -> list[object]:
    more = len(listed["files"]) - FILES_SHOWN
    files = ", ".join(listed["files"][:FILES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    shown = listed | {"requests": amount(listed["requests"]), "files": files if listed["at"] else UNLISTED}
    return [shown[heading.lower()] for heading in HEADINGS]


def _sentences(fleet: Fleet, report: dict[str, Any]) -> list[str]:
    withdrew, brings = ("Would withdraw", "would bring") if report["dry_run"] else ("Withdrew", "brings")
    requests = f"{amount(report['requests'])} requests, " if report["requests"] else ""
    period = f"from {report['from']} until {report['until']}"
    lines = [f"{withdrew} import {report['import']} of {fleet}: {requests}{period}."]
    if report["restored_requests"]:
        lines.append(
            f"That {brings} back the {amount(report['restored_requests'])} requests that it replaced."
        )
    if not report["changed"]:
        lines.append("The fleet's traffic stays as it is, since other imports or polls cover that time.")
    if report["dry_run"]:
        lines += import_flags.describe_forecast(fleet, report["would_publish"])
    elif report["changed"]:
        lines.append("While it runs, the site supersedes the shapes and outcomes that were based on it.")
    return lines
