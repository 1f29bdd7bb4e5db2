"""`fleetops release` publishes withheld entries."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base
from fleetops.errors import Refusal
from fleetops.fleets.entries.redaction import draft_release, withheld
from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.record.models import Body
from fleetops.record.visibility import Reader


class Command(base.SiteCommand):
    help = "Publish entries that were withheld while a fleet was private. This cannot be undone."
    example = "release chat --entry 7 --entry 9 --why 'The launch is public now.'"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("fleet", metavar="FLEET")
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("--entry", type=int, metavar="N", action="append", help="entry N; repeatable")
        which.add_argument("--all", action="store_true", help="every withheld entry of the fleet")
        parser.add_argument("--why", metavar="TEXT", required=True, help="the reason; it is published")
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        known = Fleet.objects.known_to(Reader.of(actor))
        # A new fleet may have taken a removed one's name, so the first --entry says which is meant.
        owner = Body.objects.filter(entry__seq=(options["entry"] or [0])[0]).values("fleet_id")
        fleet = known.filter(id__in=owner).last_named(options["fleet"]) or known.last_named(options["fleet"])
        if fleet is None:
            raise Refusal(f"There is no fleet {options['fleet']!r}. See `fleet list`.")
        while True:
            with log.appending():
                entry = log.append(draft_release(actor, fleet, options["entry"] or [], options["why"]))
            self.write_entry(entry)
            if not (options["all"] and withheld(fleet.id).exists()):
                return
