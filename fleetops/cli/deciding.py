"""The flags of a decision, which `decide` and `fleet add` share."""

from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone

from fleetops.cli import arguments
from fleetops.errors import Refusal
from fleetops.fleets.decisions import FURTHEST_AHEAD, Proposal
from fleetops.fleets.models import DEFAULT_RULES, Decision
from fleetops.thread import wording
from fleetops.thread.links import Links


def moment(text: str) -> datetime | timedelta:
    with suppress(ArgumentTypeError):
        return arguments.duration(text.removeprefix("+"))
    try:
        time = datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is not a time like 2027-03-01T09:00+01:00, or a duration like 2h"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def percentage(text: str) -> float:
    return float(text.removesuffix("%"))


def add_decision(parser: ArgumentParser, *, required: bool) -> None:
    size = parser.add_mutually_exclusive_group(required=required)
    size.add_argument("--fixed", type=int, metavar="N", help="the number of replicas")
    size.add_argument("--floor", type=int, metavar="N", help="or the fewest, to autoscale; 0 lets it sleep")
    parser.add_argument("--ceiling", type=int, metavar="M", help="the most, with --floor")
    parser.add_argument(
        "--queue-target",
        type=arguments.seconds,
        default=DEFAULT_RULES.queue_target_s,
        metavar="1s",
        help="99%% of requests should wait less than this",
    )
    for flag, name, meaning in (
        (
            "--from",
            "begins",
            "have this size ready by then: a time, in UTC unless it says, or like 30m from now",
        ),
        ("--until", "ends", "go back then to the size before: a time, or like 2h from its beginning"),
    ):
        parser.add_argument(flag, dest=name, type=moment, metavar="TIME", help=meaning)
    arguments.add_text(parser, "why", "the reason, in Markdown, which is published", required=required)
    parser.add_argument(
        "--rejected",
        metavar="TEXT",
        action="append",
        default=[],
        help="an option that lost, and why; repeatable",
    )
    parser.add_argument("--predict", metavar="TEXT", default="", help="what should be true if this is right")
    parser.add_argument(
        "--expect-replicas", type=float, metavar="N", help="predict the mean of replicas over the next cycle"
    )
    parser.add_argument(
        "--expect-within", type=percentage, metavar="99.5", help="and the percentage within the queue target"
    )
    arguments.add_cites(parser)
    arguments.add_own_key(parser)


def proposal_in(options: dict[str, Any], by_default: int = 0) -> Proposal:
    floor, ceiling, begins, ends = (options[name] for name in ("floor", "ceiling", "begins", "ends"))
    if (floor is None) != (ceiling is None):
        raise Refusal("--floor and --ceiling go together, in place of --fixed.")
    now = timezone.now()
    begins = now + begins if isinstance(begins, timedelta) else begins
    if isinstance(ends, timedelta):
        # A later beginning is refused anyway, and adding to it could overflow.
        ends = min(begins or now, now + FURTHEST_AHEAD) + ends
    return Proposal(
        next(each for each in (floor, options["fixed"], by_default) if each is not None),
        options["why"],
        options["cite"],
        options["rejected"],
        options["predict"],
        ceiling=ceiling,
        queue_target_s=options["queue_target"],
        begins=begins,
        ends=ends,
        cancels=options.get("cancel", ()),
        expected_replicas=options["expect_replicas"],
        expected_within_percent=options["expect_within"],
    )


def describe(decision: Decision) -> str:
    said = describe_stated(
        decision.entry_id, decision.fleet.name, decision.entry.content, settings.PUBLIC_URL
    )
    if decision.fleet.observed and not decision.fleet.removed_at:
        said += "\nThe fleet is only observed, so this resizes nothing. Apply the size where it runs."
    for other in decision.fleet.decisions.scheduled(timezone.now()).exclude(entry=decision.entry_id):
        said += (
            f"\nEntry {other.entry_id} is still to come, at {other.begins_at:%d %b %H:%M} UTC. "
            f"A decision with --cancel {other.entry_id} calls it off."
        )
    return said if decision.entry.body.public else f"{said}\nIt is withheld from strangers."


def describe_stated(seq: int, fleet_name: str, stated: dict[str, Any], site: str) -> str:
    size = stated["size"]
    said = f"fixes {fleet_name} at {wording.replicas(size)}"
    if size["floor"] < size["ceiling"]:
        target = wording.span(stated["queue_target_s"])
        said = f"autoscales {fleet_name} from {wording.replicas(size)}, for a queue time under {target}"
    return f"Entry {seq} {said}{wording.period(stated)}: {Links(site).entry(seq)}"
