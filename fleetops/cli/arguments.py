"""Flags that several commands take, and their values."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.urls import reverse

from fleetops.access.models import Scope
from fleetops.fleets.catalogue import fleet_named
from fleetops.fleets.models import Decision

DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")
UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
LONGEST_DAYS = 36500


def duration(text: str) -> timedelta:
    match = DURATION.fullmatch(text.strip())
    seconds = float(match[1]) * UNITS_S[match[2]] if match else 0
    if not 0 < seconds <= LONGEST_DAYS * UNITS_S["d"]:
        raise ArgumentTypeError(
            f"{text!r} is not a duration like 500ms, 90s, 30m, 12h or 7d, up to {LONGEST_DAYS}d"
        )
    return timedelta(seconds=seconds)


def add_decision(parser: ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--fixed", type=int, metavar="N", required=required, help="the number of replicas")
    parser.add_argument("--why", metavar="TEXT", required=required, help="the reason, which is published")
    parser.add_argument(
        "--cite",
        type=int,
        metavar="N",
        action="append",
        default=[],
        help="an entry that it rests on; repeatable",
    )


def add_grant(parser: ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER")
    parser.add_argument("scope", metavar="SCOPE", choices=Scope.values, help=", ".join(Scope.values))
    add_fleet_limit(parser)


def add_fleet_limit(parser: ArgumentParser) -> None:
    parser.add_argument("--fleet", metavar="F", help="one fleet (default: every fleet)")


def limiting_fleet_id(options: dict[str, Any]) -> str:
    # An empty --fleet, as from an unset shell variable, must not mean every fleet.
    return "" if options["fleet"] is None else fleet_named(options["fleet"]).id


def describe(decision: Decision) -> str:
    link = settings.PUBLIC_URL + reverse("entry", args=[decision.entry_id])
    replicas = f"{decision.floor} replica{'' if decision.floor == 1 else 's'}"
    return f"Entry {decision.entry_id} fixes {decision.fleet} at {replicas}: {link}"
