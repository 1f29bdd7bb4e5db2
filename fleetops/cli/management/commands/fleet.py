from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import arguments, base
from fleetops.fleets.catalogue import DEFAULT_SLOTS, add_fleet, fleet_named, remove_fleet
from fleetops.fleets.decisions import Proposal
from fleetops.fleets.models import Fleet
from fleetops.invocation import command_line


class Command(base.SiteCommand):
    help = "Add, list or remove fleets. Only `decide` resizes one."
    example = "fleet add chat --url http://127.0.0.1:8001/v1 --url http://127.0.0.1:8002/v1"

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = base.add_action(actions, "add", "add a fleet, with its first decision")
        add.add_argument("name", metavar="NAME", help="what clients send as `model`")
        source = add.add_mutually_exclusive_group(required=True)
        source.add_argument(
            "--model", metavar="ID_OR_DIR", help="a hub id or a folder, for the built-in engine"
        )
        source.add_argument("--url", action="append", help="a running server, ending in /v1; repeatable")
        add.add_argument(
            "--upstream-model", metavar="NAME", default="", help="the model's name on those servers"
        )
        add.add_argument("--task", choices=["generate"], default="generate", help="what the model does")
        add.add_argument(
            "--slots",
            type=int,
            metavar="N",
            default=DEFAULT_SLOTS,
            help="requests a replica (default: %(default)s)",
        )
        arguments.add_decision(add, required=False)
        base.add_json(base.add_action(actions, "list", "list the fleets"))
        remove = base.add_action(actions, "remove", "drain a fleet and free its name; its entries stay")
        remove.add_argument("name", metavar="NAME")
        remove.add_argument(
            "--why", metavar="TEXT", default="The fleet is removed.", help="the reason, published"
        )

    def run(self, actor: User, options: dict[str, Any]) -> None:
        {"add": self._add, "list": self._list, "remove": self._remove}[options["action"]](actor, options)

    def _add(self, actor: User, options: dict[str, Any]) -> None:
        urls = options["url"] or []
        replicas = len(urls) or 1 if options["fixed"] is None else options["fixed"]
        why = (
            "A first size, before any traffic has been measured."
            if options["why"] is None
            else options["why"]
        )
        fleet = add_fleet(
            actor,
            options["name"],
            Proposal(replicas, why, options["cite"]),
            model=options["model"] or "",
            urls=urls,
            upstream_model=options["upstream_model"],
            slots=options["slots"],
        )
        self.stdout.write(arguments.describe(fleet.decision_in_force()))
        self.stdout.write(f"To see its replicas start: {command_line('status', '--as', actor.username)}")

    def _list(self, actor: User, options: dict[str, Any]) -> None:
        # URLs and folders are not public.
        held = require(actor, Scope.METRICS)
        fleets = [
            {"name": fleet.name, **fleet.decision_in_force().size, "slots": fleet.slots}
            | {"model": fleet.model or fleet.upstream_model, "urls": fleet.urls}
            for fleet in Fleet.objects.live()
            if fleet.id in held
        ]
        self.write_list("fleets", fleets, as_json=options["json"])

    def _remove(self, actor: User, options: dict[str, Any]) -> None:
        self.stdout.write(
            arguments.describe(remove_fleet(actor, fleet_named(options["name"]), options["why"]))
        )
        self.stdout.write(f"Removed {options['name']}. Its entries stay on the record.")
