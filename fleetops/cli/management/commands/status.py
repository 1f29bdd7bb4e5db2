from argparse import ArgumentParser
from dataclasses import asdict
from textwrap import indent
from typing import Any

from fleetops import durations
from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import base, tables
from fleetops.fleets.models import Fleet
from fleetops.fleets.node_status import nodes_for
from fleetops.fleets.status import NO_REDIS, FleetStatus, outage, status_of
from fleetops.invocation import command_line
from fleetops.sizing.observed import Observation, ObservedFigures, observation_of

SCALINGS_SHOWN = 3


class Command(base.SiteCommand):
    help = "Show the fleets and their replicas: as tables in a terminal, and otherwise as JSON."
    example = "status --json"

    def add_arguments(self, parser: ArgumentParser) -> None:
        base.add_json(base.add_actor(parser))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        held = require(actor, Scope.METRICS)
        shown = list(Fleet.objects.live().within(held))
        fleets = list(zip(status_of(shown), map(observation_of, shown), strict=True))
        fault = outage()
        nodes = [] if fault == NO_REDIS else nodes_for(held)
        if options["json"] or not self.stdout.isatty():
            stated = [asdict(fleet) | {"observation": seen and asdict(seen)} for fleet, seen in fleets]
            self.write_json({"outage": fault, "fleets": stated, "nodes": list(map(asdict, nodes))})
            return
        if fault:
            self.stdout.write(f"{fault} If the site is not running, start it: {command_line('up')}")
            self.stdout.write("The states below may be out of date.")
        if not fleets:
            self.stdout.write("There are no fleets.")
        for fleet, observation in fleets:
            self.stdout.write(_observed_heading(fleet) if observation else _heading(fleet))
            self._write_fleet(fleet)
            if observation:
                self._write_observation(fleet, observation)
        if len(nodes) > 1:
            self.stdout.write("")
            self.write_table(tables.of_nodes(nodes))

    def _write_fleet(self, fleet: FleetStatus) -> None:
        for alert in fleet.alerts.values():
            self.stdout.write(self.style.ERROR(f"  ATTENTION: {alert} {fleet.dashboard}"))
        for coming in fleet.to_come:
            size = f"{coming.floor} to {coming.ceiling}" if coming.floor < coming.ceiling else coming.floor
            self.stdout.write(
                f"  To come: {size} from {coming.begins:%d %b %H:%M} UTC (entry {coming.decision})"
            )
        if fleet.updating:
            self.stdout.write("  An update is unfinished: some replicas run another configuration.")
        if fleet.replicas:
            self.write_table(tables.of_replicas(fleet.replicas))
        for standby in fleet.standbys:
            self.stdout.write(f"  Standby on {standby.node}: {standby.summary}")
        for change in fleet.scalings[:SCALINGS_SHOWN]:
            time = f"{change.time:%d %b %H:%M:%S} UTC"
            self.stdout.write(f"  From {change.before} to {change.after} at {time}. {change.reason}")
        for failure in fleet.failures:
            self.stdout.write(f"  {failure.replica} failed at {failure.time:%H:%M:%S} UTC. {failure.reason}")
            if failure.log and failure is fleet.failures[0]:
                self.stdout.write(indent(failure.log, "    | "))
        for each in fleet.ejections:
            time = f"{each.time:%d %b %H:%M:%S} UTC"
            self.stdout.write(f"  {each.replica} was ejected at {time}. {each.reason}")
        for event in fleet.events:
            self.stdout.write(
                f"  {event.kind.capitalize()} of {event.replica} at {event.time:%H:%M:%S} UTC. {event.reason}"
            )

    def _write_observation(self, fleet: FleetStatus, seen: Observation) -> None:
        if seen.latest:
            self.stdout.write(f"  {_figures(seen.latest)}")
        elif not seen.prometheus:
            self.stdout.write(f"  To give it traffic: {command_line('import', fleet.name, 'FILE')}")
        if seen.prometheus:
            selector = f" with {seen.selector}" if seen.selector else ""
            self.stdout.write(
                f"  Read from {seen.prometheus}{selector}, up to {seen.polled_until:%d %b %H:%M} UTC."
            )


def _heading(fleet: FleetStatus) -> str:
    queue = "" if fleet.queued is None else f", {fleet.in_flight} in flight, {fleet.queued} queued"
    bounds = f"autoscaled from {fleet.floor} to {fleet.ceiling} by " * (fleet.floor < fleet.ceiling)
    return f"{fleet.name}: {fleet.ready} of {fleet.wanted} ready{queue} ({bounds}{_entry(fleet)})"


def _observed_heading(fleet: FleetStatus) -> str:
    size = f"{fleet.floor} to {fleet.ceiling}" if fleet.floor < fleet.ceiling else fleet.floor
    return f"{fleet.name}: only observed; its size should be {size} ({_entry(fleet)})"


def _entry(fleet: FleetStatus) -> str:
    return f"entry {fleet.decision}" + (f", until {fleet.until:%d %b %H:%M} UTC" if fleet.until else "")


def _figures(latest: ObservedFigures) -> str:
    figures = (
        (latest.requests_a_minute, "{:,.1f} requests a minute"),
        (latest.ready, "{:g} ready"),
        (latest.running, "{:,.0f} in flight"),
        (latest.queued, "{:,.0f} queued"),
        (latest.queue_time_s, "a mean queue time of {:.2f} s"),
        (latest.late_percent, "{:.1f}% over the target"),
    )
    known = ", ".join(wording.format(value) for value, wording in figures if value is not None)
    return f"At {latest.at:%d %b %Y %H:%M} UTC, {durations.describe(latest.age_s)} ago: {known}."
