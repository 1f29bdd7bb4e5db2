"""`fleetops audit` shows the audit log."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.audit import events
from fleetops.access.models import Event, User
from fleetops.cli import base
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.times import rfc3339_or_none

MAX_EVENTS = 1_000_000


class Command(base.SiteCommand):
    help = "Show the audit log, newest first. It is for admins only."
    example = "audit --topic grant maria"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("words", nargs="*", metavar="WORD", help="a user, fleet, IP address or any text")
        parser.add_argument("--topic", choices=Event.Topic.values, default="")
        parser.add_argument("--last", type=int, default=50, metavar="N", help="how many (default: 50)")
        base.add_json(base.add_actor(parser))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        if not 1 <= options["last"] <= MAX_EVENTS:
            raise Refusal(f"--last must be from 1 to {MAX_EVENTS:,}.")
        fleet_names = Fleet.objects.names()
        found = events(actor, fleet_names, options["topic"], " ".join(options["words"]))
        listed = [
            {
                "time": rfc3339_or_none(each.at),
                "topic": each.topic,
                "actor": each.actor or None,
                "address": each.address or None,
                "fleet": fleet_names.get(each.fleet_id),
                "text": each.text,
            }
            for each in found[: options["last"]]
        ]
        self.write_list("events", listed, as_json=options["json"])
