from argparse import ArgumentParser
from dataclasses import asdict
from textwrap import indent
from typing import Any

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import base, tables
from fleetops.fleets.models import Fleet
from fleetops.fleets.node_status import nodes_for
from fleetops.fleets.status import NO_REDIS, FleetStatus, outage, status_of
from fleetops.invocation import command_line

SCALINGS_SHOWN = 3


class Command(base.SiteCommand):
    help = "Show the fleets and their replicas: as tables in a terminal, and otherwise as JSON."
    example = "status --json"

    def add_arguments(self, parser: ArgumentParser) -> None:
        base.add_json(base.add_actor(parser))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        held = require(actor, Scope.METRICS)
        fleets = status_of(fleet for fleet in Fleet.objects.live() if fleet.id in held)
        fault = outage()
        nodes = [] if fault == NO_REDIS else nodes_for(held)
        if options["json"] or not self.stdout.isatty():
            self.write_json(
                {"outage": fault, "fleets": list(map(asdict, fleets)), "nodes": list(map(asdict, nodes))}
            )
            return
        if fault:
            self.stdout.write(f"{fault} If the site is not running, start it: {command_line('up')}")
        if not fleets:
            self.stdout.write("There are no fleets.")
        for fleet in fleets:
            self._write_fleet(fleet)
        if len(nodes) > 1:
            self.stdout.write("")
            self.write_table(tables.of_nodes(nodes))

    def _write_fleet(self, fleet: FleetStatus) -> None:
        queue = "" if fleet.queued is None else f", {fleet.in_flight} in flight, {fleet.queued} queued"
        bounds = f"autoscaled from {fleet.floor} to {fleet.ceiling} by " * (fleet.floor < fleet.ceiling)
        until = f", until {fleet.until:%d %b %H:%M} UTC" if fleet.until else ""
        decided = f"{bounds}entry {fleet.decision}{until}"
        self.stdout.write(f"{fleet.name}: {fleet.ready} of {fleet.wanted} ready{queue} ({decided})")
        for alert in fleet.alerts.values():
            self.stdout.write(self.style.ERROR(f"  ATTENTION: {alert}"))
        for coming in fleet.scheduled:
            size = f"{coming.floor} to {coming.ceiling}" if coming.floor < coming.ceiling else coming.floor
            self.stdout.write(
                f"  To come: {size} from {coming.begins:%d %b %H:%M} UTC (entry {coming.decision})"
            )
        if fleet.updating:
            self.stdout.write("  An update is replacing its replicas.")
        if fleet.replicas:
            self.write_table(tables.of_replicas(fleet.replicas))
        for standby in fleet.standbys:
            self.stdout.write(f"  Standby on {standby.node}: {standby.summary}")
        for change in fleet.scalings[:SCALINGS_SHOWN]:
            self.stdout.write(
                f"  From {change.before} to {change.after} at {change.time:%H:%M:%S} UTC. {change.reason}"
            )
        for failure in fleet.failures:
            self.stdout.write(f"  {failure.replica} failed at {failure.time:%H:%M:%S} UTC. {failure.reason}")
            if failure.log and failure is fleet.failures[0]:
                self.stdout.write(indent(failure.log, "    | "))
        for each in fleet.ejections:
            self.stdout.write(f"  {each.replica} was ejected at {each.time:%H:%M:%S} UTC. {each.reason}")
