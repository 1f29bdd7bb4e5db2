"""`fleetops decide` logs a decision or a cancellation, on this site or a remote one."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base, remote
from fleetops.cli.flags import common, decisions
from fleetops.fleets.decisions import submit
from fleetops.fleets.lifecycle import fleet_named


class Command(base.SiteCommand):
    help = "Log a decision on the public record, which resizes the fleet; or cancel a scheduled one."
    example = "decide demo --fixed 3 --why 'Requests queued for 2 s at noon.' --key ~/.ssh/id_ed25519"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("fleet", metavar="FLEET")
        decisions.add_decision(parser, required=True)
        common.add_repeatable(parser, "--cancel", "N", "cancel scheduled decision N; needs no size", int)
        parser.add_argument("--replacing", type=int, metavar="N", help="fail unless N is the latest decision")
        help = f"log it on a remote site; needs --key or {remote.API_KEY_VARIABLE}"
        parser.add_argument("--site", metavar="URL", help=help)
        base.add_actor(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if (site := options["site"]) is None:
            super().handle(*args, **options)
            return
        request, key = decisions.request_from(options), options["own_key"]
        seq, body = remote.decide(
            site, options["fleet"], request, options["replacing"], key, options["actor"]
        )
        self.stdout.write(decisions.describe_body(seq, body, site.rstrip("/")))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        fleet, request = fleet_named(options["fleet"]), decisions.request_from(options)
        entry = submit(
            actor, fleet, request, replacing=options["replacing"], sign=common.signer_from(options)
        )
        self.stdout.write(decisions.describe(fleet, entry))
