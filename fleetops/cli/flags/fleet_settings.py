"""The flags that say what a fleet is, which `fleet add` and `fleet set` share."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import fields
from typing import Any

from fleetops.cli.flags import common
from fleetops.fleets.backends.source import FleetSource
from fleetops.fleets.models import DEFAULT_RULES, DEFAULT_SLOTS, ENCODING_SLOTS, Roll
from fleetops.fleets.settings import FleetSettings
from fleetops.record.figures import Level
from serving.protocol.routing_table import RoutingPolicy


def add_source(parser: ArgumentParser, *, new: bool) -> None:
    source = parser.add_mutually_exclusive_group(required=new)
    source.add_argument("--model", metavar="ID_OR_DIR", help="a hub id or a folder, for the built-in engine")
    source.add_argument("--command", metavar="'CMD {port}'", help="a server that the nodes launch")
    source.add_argument(
        "--url",
        dest="urls",
        metavar="URL",
        action="append",
        default=[],
        help="a running server, ending in /v1; repeatable",
    )
    if new:
        source.add_argument(
            "--observed", action="store_true", help="something else runs and routes it; only keep its record"
        )
    parser.set_defaults(observed=None)
    parser.add_argument(
        "--revision",
        metavar="TEXT",
        help="a --model's branch, tag or commit; for other servers, only published",
    )
    parser.add_argument("--upstream-model", metavar="NAME", help="the model's name on other servers")
    parser.add_argument(
        "--trust-remote-code",
        action=BooleanOptionalAction,
        help="let a --model run its own Python code on the nodes",
    )


def source_in(options: dict[str, Any]) -> FleetSource:
    return FleetSource(**{field.name: options[field.name] for field in fields(FleetSource)})


def add_choices(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--slots",
        type=int,
        metavar="N",
        help=f"requests a replica (at first {DEFAULT_SLOTS}; {ENCODING_SLOTS} for an encoding --model)",
    )
    parser.add_argument(
        "--kv-cache",
        dest="kv_cache_bytes",
        type=common.size_or_auto,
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
        "--cycle", dest="cycle_s", type=common.seconds, metavar="1d", help="the period of its traffic"
    )
    parser.add_argument(
        "--time-zone", metavar="Europe/Berlin", help="where its cycles begin at midnight (at first: UTC)"
    )
    routing = parser.add_argument_group("routing, with the values that a fleet starts with")
    routing.add_argument(
        "--policy", choices=list(map(str, RoutingPolicy)), help=f"at first {DEFAULT_RULES.policy}"
    )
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
            flag, dest=name, type=common.seconds, metavar=f"{getattr(DEFAULT_RULES, name)}s", help=meaning
        )
    keys = routing.add_mutually_exclusive_group()
    keys.add_argument(
        "--upstream-key-file",
        dest="upstream_keys",
        action="append",
        type=common.text_file,
        metavar="FILE",
        help="the key that the servers demand, or - for standard input; once for all, or once for each --url",
    )
    keys.add_argument(
        "--no-upstream-key", dest="upstream_keys", action="store_const", const=[], help="send none"
    )
    launching = parser.add_argument_group("launching")
    launching.add_argument(
        "--gpus", type=int, metavar="N", help="for each replica; with --url or --observed, only published"
    )
    launching.add_argument(
        "--memory",
        dest="memory_bytes",
        type=common.size_or_auto,
        metavar="SIZE",
        help="what a replica needs on each of its GPUs, which it then shares; with none, of the host's",
    )
    launching.add_argument(
        "--standby", action=BooleanOptionalAction, help="fork the built-in engine's replicas (at first: yes)"
    )
    launching.add_argument(
        "--start-timeout",
        dest="start_timeout_s",
        type=common.seconds,
        metavar="2h",
        help="downloads included",
    )
    launching.add_argument(
        "--roll",
        choices=list(map(str, Roll)),
        help="old-first lets an update stop an old replica where no new one fits beside it",
    )
    described = parser.add_argument_group(
        "what the servers of a --url, --command or --observed fleet are; only published"
    )
    described.add_argument("--model-name", metavar="NAME", help="default: the name that they serve")
    described.add_argument("--device", metavar="NAME")


def choices_in(options: dict[str, Any]) -> FleetSettings:
    return FleetSettings(**{field.name: options[field.name] for field in fields(FleetSettings)})
