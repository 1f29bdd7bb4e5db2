import json
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from django.utils import timezone

from fleetops import durations
from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import base
from fleetops.cli.flags import common, loadgen
from fleetops.cli.flags.loadgen import rounded
from fleetops.errors import Refusal
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.models import Fleet, Replica
from fleetops.invocation import command_line
from fleetops.sizing.loadgen import site_fleet
from fleetops.sizing.loadgen.client import TargetServer
from fleetops.sizing.loadgen.closed_loop import ConcurrencyLevel
from fleetops.sizing.loadgen.preflight import KeyRefused, checked_key, checked_url
from fleetops.sizing.loadgen.profiling import Measurement, ProfilePlan, profile
from fleetops.sizing.performance import profiles
from serving.protocol.messages import MAX_SLOTS, RuntimeKind, Task

KEY_VARIABLE = "FLEETOPS_UPSTREAM_KEY"
# A fleet's name has no slash. It may have a colon, as in llama3:8b, but hardly a port after that.
ADDRESS = re.compile(r"/|^(localhost|[\d.]+):\d+$")
URL_OPTIONS = ("fleet", "upstream_model", "upstream_key_file", "task")
HEADINGS = ("AT ONCE", "REQUESTS/S", "TOKENS/S", "FIRST TOKEN", "A TOKEN", "LATENCY", "SLOWDOWN")
SERVED_TRAFFIC = (
    "The replica also served traffic while it was profiled, so it may be faster than the profile says."
)


class Command(base.SiteCommand):
    help = (
        "Measure what one replica does at rising concurrency, and recommend its slots. A URL needs no site."
    )
    example = (
        "profile http://127.0.0.1:8080/v1 --prompt-tokens 1000 --output-tokens 200 --output profile.json"
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("target", metavar="FLEET_OR_URL", help="a fleet, or one OpenAI-compatible server")
        for part, default in (("prompt", ProfilePlan.prompt_tokens), ("output", ProfilePlan.output_tokens)):
            meaning = f"in each request (default: the fleet's mean, or else {default})"
            parser.add_argument(f"--{part}-tokens", type=loadgen.tokens, metavar="N", help=meaning)
        parser.add_argument(
            "--max-concurrency",
            type=loadgen.count_up_to(MAX_SLOTS),
            default=ProfilePlan.max_concurrency,
            metavar="N",
            help="the most requests at once (default: %(default)s)",
        )
        parser.add_argument(
            "--for",
            dest="limit_s",
            type=common.seconds,
            default=ProfilePlan.limit_s,
            metavar="2m",
            help="the longest that it takes; longer is also steadier",
        )
        parser.add_argument("--output", type=Path, metavar="FILE", help="write it, for `advise --profile`")
        url = parser.add_argument_group("with a URL")
        url.add_argument("--fleet", metavar="NAME", help="keep the result as this fleet's profile")
        url.add_argument("--upstream-model", metavar="NAME", help="if the server has several")
        url.add_argument(
            "--upstream-key-file",
            type=common.text_file,
            metavar="FILE",
            help=f"the key that it demands, or - for standard input (default: ${KEY_VARIABLE})",
        )
        url.add_argument(
            "--task", choices=[each.value for each in Task], help="(default: whichever it serves)"
        )
        base.add_json(parser)
        base.add_actor(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if (path := options["output"]) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise Refusal(f"Cannot write {path}. Give --output a file, in a folder that you may write to.")
        if not ADDRESS.search(options["target"]):
            if stray := next((name for name in URL_OPTIONS if options[name] is not None), None):
                raise Refusal(f"--{stray.replace('_', '-')} goes with a URL, like http://HOST:8000/v1.")
        elif options["fleet"] is None:
            self._report(_measure_url(options, None), None, options)
            return
        super().handle(*args, **options)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        fleet = fleet_named(options["target"] if options["fleet"] is None else options["fleet"])
        require(actor, Scope.OPERATE, fleet.id)
        if options["fleet"] is None:
            measurement = _measure_replica(options, site_fleet.idlest_replica(fleet))
        else:
            measurement = _measure_url(options, fleet)
        site_fleet.store(fleet, measurement.replica_model)
        self._report(measurement, fleet, options)

    def _report(self, measurement: Measurement, fleet: Fleet | None, options: dict[str, Any]) -> None:
        levels = [
            asdict(each)
            | {name: getattr(each, name) for name in ("requests_per_s", "tokens_per_s", "token_s")}
            | {"slowdown": measurement.slowdown(each)}
            for each in measurement.levels
        ]
        measured = {
            "model": measurement.model,
            "task": measurement.task,
            "levels": levels,
            "why_slots": measurement.why_slots,
        }
        document = profiles.document_of(measurement.replica_model) | measured
        if options["json"]:
            self.write_json(document)
        else:
            self._describe(measurement, fleet)
        if path := options["output"]:
            try:
                path.write_text(json.dumps(document, indent=2) + "\n")
            except OSError as error:
                raise Refusal(f"Cannot write {path}: {error.strerror}.") from None

    def _describe(self, measurement: Measurement, fleet: Fleet | None) -> None:
        rows = [
            (
                each.concurrency,
                *map(rounded, (each.requests_per_s, each.tokens_per_s)),
                *(
                    "-" if time is None else durations.describe(time)
                    for time in (each.first_token_s, each.token_s, each.latency_s)
                ),
                f"{measurement.slowdown(each):.2f}",
            )
            for each in measurement.levels
        ]
        self.write_table([HEADINGS, *rows])
        replica_model = measurement.replica_model
        size = f"{replica_model.prompt_tokens:,.0f} prompt tokens"
        times = (
            f"{durations.describe(replica_model.fixed_s)}, plus "
            f"{durations.describe(replica_model.prompt_token_s)} a "
            "prompt token"
        )
        if measurement.task == Task.GENERATE:
            size += f" and {replica_model.output_tokens:,.0f} output tokens"
            times += f" and {durations.describe(replica_model.output_token_s)} an output token"
        lines = ["", f"That is {measurement.model}, with {size}.", f"Alone, a request takes {times}."]
        lines += replica_model.assumptions
        if fleet:
            lines.append(f"Advice on {fleet} now uses this profile.")
        lines += [
            "",
            f"Recommended slots: {'at least ' * measurement.still_growing}{replica_model.slots}. "
            f"{measurement.why_slots}",
        ]
        if fleet and fleet.slots == replica_model.slots:
            lines.append(f"{fleet} has that many already.")
        elif fleet and measurement.still_growing and fleet.slots > measurement.slots:
            lines.append(f"{fleet} has {fleet.slots}, and this is no reason to lower them.")
        else:
            words = ("fleet", "set", fleet.name if fleet else "NAME", "--slots", str(replica_model.slots))
            lines.append("  " + (command_line(*words) if fleet else " ".join(["fleetops", *words])))
        self.stdout.write("\n".join(lines))


def _measure_url(options: dict[str, Any], fleet: Fleet | None) -> Measurement:
    key = checked_key(options["upstream_key_file"] or os.environ.get(KEY_VARIABLE, ""))
    task = options["task"] and Task(options["task"])
    server = TargetServer(checked_url(options["target"]), key, options["upstream_model"] or "", task)
    try:
        return _measure(server, _plan(options, fleet), server.url)
    except KeyRefused as refusal:
        raise Refusal(f"{refusal} Give it with --upstream-key-file, or in {KEY_VARIABLE}.") from None


def _measure_replica(options: dict[str, Any], replica: Replica) -> Measurement:
    plan, began_at = _plan(options, replica.fleet), timezone.now()
    if replica.runtime == RuntimeKind.ENGINE and replica.slots <= plan.max_concurrency:
        remedy = "The built-in engine runs no more than its slots: raise them, and profile it again."
        plan = replace(plan, max_concurrency=replica.slots, remedy=remedy)
    if (in_flight := [site_fleet.in_flight(replica)])[0]:
        print("The replica is serving traffic. That skews the result, and this slows it.", file=sys.stderr)
    name = f"replica {replica.id} of {replica.fleet}"
    measurement = _measure(
        site_fleet.server_of(replica), plan, name, lambda: in_flight.append(site_fleet.in_flight(replica))
    )
    if any(in_flight) or site_fleet.has_served(replica, began_at):
        measurement.notes.append(SERVED_TRAFFIC)
    return measurement


def _plan(options: dict[str, Any], fleet: Fleet | None) -> ProfilePlan:
    prompt, output = (fleet and site_fleet.typical_request(fleet)) or (
        ProfilePlan.prompt_tokens,
        ProfilePlan.output_tokens,
    )
    sizes = (options["prompt_tokens"] or prompt, options["output_tokens"] or output)
    return ProfilePlan(*sizes, options["max_concurrency"], options["limit_s"])


def _measure(
    server: TargetServer, plan: ProfilePlan, name: str, after_level: Callable[[], None] = lambda: None
) -> Measurement:
    def on_level(level: ConcurrencyLevel) -> None:
        print(f"  {level.concurrency} at once: {rounded(level.requests_per_s)} requests/s", file=sys.stderr)
        after_level()

    print(f"Measuring {name}, for up to {durations.describe(plan.limit_s)}.", file=sys.stderr)
    return profile(server, plan, on_level)
