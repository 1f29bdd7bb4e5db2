from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import fields
from typing import Any

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.cli import arguments, base
from fleetops.fleets.catalogue import add_fleet, fleet_named, remove_fleet
from fleetops.fleets.configuration import Choices, configure
from fleetops.fleets.disclosure import withheld
from fleetops.fleets.models import DEFAULT_RULES, DEFAULT_SLOTS, ENCODING_SLOTS, Fleet
from fleetops.fleets.upstream_keys import keys_by_url, set_upstream_keys
from fleetops.invocation import command_line
from fleetops.record.figures import Level
from serving.orders import Task
from serving.router.rotation import Policy


class Command(base.SiteCommand):
    help = "Add, set, list or remove fleets. Only `decide` resizes one."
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
        add.add_argument(
            "--task", choices=list(map(str, Task)), default=Task.GENERATE, help="what the model does"
        )
        add.add_argument(
            "--trust-remote-code",
            action="store_true",
            help="let the model run its own Python code on the nodes",
        )
        _add_choices(add)
        arguments.add_decision(add, required=False)
        change = base.add_action(actions, "set", "change a fleet, and log its new configuration")
        change.add_argument("name", metavar="NAME")
        _add_choices(change)
        change.add_argument("--why", metavar="TEXT", default="", help="the reason, published")
        base.add_json(base.add_action(actions, "list", "list the fleets"))
        remove = base.add_action(actions, "remove", "drain a fleet and free its name; its entries stay")
        remove.add_argument("name", metavar="NAME")
        remove.add_argument(
            "--why", metavar="TEXT", default="The fleet is removed.", help="the reason, published"
        )
        arguments.add_own_key(remove)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        actions = {"add": self._add, "set": self._set, "list": self._list, "remove": self._remove}
        actions[options["action"]](actor, options)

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
            arguments.proposal_in(options | {"fixed": replicas, "why": why}),
            model=options["model"] or "",
            urls=urls,
            upstream_model=options["upstream_model"],
            upstream_keys=options["upstream_keys"] or (),
            task=Task(options["task"]),
            trust_remote_code=options["trust_remote_code"],
            choices=_choices_in(options),
            sign=arguments.sign_in(options),
        )
        self.stdout.write(arguments.describe(fleet.decision_in_force()))
        self.stdout.write(f"To see its replicas start: {command_line('status', '--as', actor.username)}")

    def _set(self, actor: User, options: dict[str, Any]) -> None:
        fleet = fleet_named(options["name"])
        choices, keys = _choices_in(options), options["upstream_keys"]
        # Checked first, so that a bad key leaves the rest as it was too.
        keys_by_url(fleet, keys or ())
        if keys is None or choices != Choices():
            self.write_entry(configure(actor, fleet, choices, options["why"]))
        if keys is not None:
            set_upstream_keys(actor, fleet, keys)
            self.stdout.write(f"The servers of {fleet} are now sent {'the new' if keys else 'no'} key.")
        if options["level"] == Level.PRIVATE:
            self.stdout.write("Entries that were public stay public.")
        elif options["level"] and withheld(fleet.id).exists():
            self.stdout.write("Entries that were withheld stay so, until you `release` them.")

    def _list(self, actor: User, options: dict[str, Any]) -> None:
        # URLs and folders are not public.
        held = require(actor, Scope.METRICS)
        fleets = [
            {"name": fleet.name, **fleet.decision_in_force().size, "slots": fleet.slots}
            | {"level": fleet.level, "model": fleet.model or fleet.upstream_model, "urls": fleet.urls}
            | {"task": fleet.task, "policy": fleet.policy}
            for fleet in Fleet.objects.live()
            if fleet.id in held
        ]
        self.write_list("fleets", fleets, as_json=options["json"])

    def _remove(self, actor: User, options: dict[str, Any]) -> None:
        decision = remove_fleet(
            actor, fleet_named(options["name"]), options["why"], arguments.sign_in(options)
        )
        self.stdout.write(arguments.describe(decision))
        self.stdout.write(f"Removed {options['name']}. Its entries stay on the record.")


def _add_choices(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--slots",
        type=int,
        metavar="N",
        help=f"requests a replica (at first {DEFAULT_SLOTS}; {ENCODING_SLOTS} for an encoding --model)",
    )
    parser.add_argument(
        "--kv-cache",
        dest="kv_cache_bytes",
        type=arguments.size_or_auto,
        metavar="SIZE",
        help="the built-in engine's budget for each replica, like 4GiB (at first auto)",
    )
    parser.add_argument("--level", choices=Level.values, help="what is published (at first: lessons)")
    parser.add_argument("--contact", metavar="TEXT", help="whom to ask, published (at first: who added it)")
    parser.add_argument(
        "--require-own-key",
        dest="own_key_required",
        action=BooleanOptionalAction,
        help="take only decisions that their authors have signed",
    )
    parser.add_argument(
        "--cycle", dest="cycle_s", type=_seconds, metavar="1d", help="the period of its traffic"
    )
    routing = parser.add_argument_group("routing, with the values that a fleet starts with")
    routing.add_argument("--policy", choices=list(map(str, Policy)), help=f"at first {DEFAULT_RULES.policy}")
    routing.add_argument(
        "--queue-limit",
        type=int,
        metavar=str(DEFAULT_RULES.queue_limit),
        help="requests that may wait for a slot",
    )
    for flag, name, meaning in (
        ("--max-wait", "max_wait_s", "how long each may wait"),
        ("--stall", "stall_s", "how long a replica may show no progress, beyond what its work explains"),
        ("--timeout", "timeout_s", "the longest that a replica may be silent on a request"),
    ):
        routing.add_argument(
            flag, dest=name, type=_seconds, metavar=f"{getattr(DEFAULT_RULES, name)}s", help=meaning
        )
    keys = routing.add_mutually_exclusive_group()
    keys.add_argument(
        "--upstream-key-file",
        dest="upstream_keys",
        action="append",
        type=arguments.text_file,
        metavar="FILE",
        help="the key that the servers demand, or - for standard input; once for all, or once for each --url",
    )
    keys.add_argument(
        "--no-upstream-key", dest="upstream_keys", action="store_const", const=[], help="send none"
    )
    described = parser.add_argument_group("what the servers of a --url fleet are; only published")
    described.add_argument("--model-name", metavar="NAME", help="default: the name that they serve")
    described.add_argument("--revision", metavar="TEXT")
    described.add_argument("--device", metavar="NAME")
    described.add_argument("--gpus", type=int, metavar="N", help="for each")


def _seconds(text: str) -> float:
    return arguments.duration(text).total_seconds()


def _choices_in(options: dict[str, Any]) -> Choices:
    return Choices(**{field.name: options[field.name] for field in fields(Choices)})
