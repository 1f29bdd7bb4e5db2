from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import base
from fleetops.fleets.models import Fleet
from fleetops.fleets.status import FleetStatus, outage, status_of
from fleetops.invocation import command_line


class Command(base.SiteCommand):
    help = "Show the fleets and their replicas: as tables in a terminal, and otherwise as JSON."
    example = "status --json"

    def add_arguments(self, parser: ArgumentParser) -> None:
        base.add_json(base.add_actor(parser))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        held = require(actor, Scope.METRICS)
        fleets = status_of(fleet for fleet in Fleet.objects.live() if fleet.id in held)
        fault = outage()
        if options["json"] or not self.stdout.isatty():
            self.write_json({"outage": fault, "fleets": [asdict(fleet) for fleet in fleets]})
            return
        if fault:
            self.stdout.write(f"{fault} If the site is not running, start it: {command_line('up')}")
        if not fleets:
            self.stdout.write("There are no fleets.")
        for fleet in fleets:
            self._write_fleet(fleet)

    def _write_fleet(self, fleet: FleetStatus) -> None:
        queue = "" if fleet.queued is None else f", {fleet.in_flight} in flight, {fleet.queued} queued"
        self.stdout.write(
            f"{fleet.name}: {fleet.ready} of {fleet.floor} ready{queue} (entry {fleet.decision})"
        )
        if fleet.replicas:
            rows = [
                ("  " + r.id, r.state, r.pid, r.in_flight, r.url, r.reason or r.engine)
                for r in fleet.replicas
            ]
            self.write_table([("  REPLICA", "STATE", "PID", "IN FLIGHT", "URL", "NOTE"), *rows])
        for failure in fleet.failures:
            self.stdout.write(f"  {failure.replica} failed at {failure.time:%H:%M:%S} UTC. {failure.reason}")
        for each in fleet.ejections:
            self.stdout.write(f"  {each.replica} was ejected at {each.time:%H:%M:%S} UTC. {each.reason}")
