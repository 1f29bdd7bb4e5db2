"""The flags of a decision, which `decide` and `fleet add` share."""

from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone

from fleetops import durations
from fleetops.cli.flags import common
from fleetops.errors import Refusal
from fleetops.fleets.decisions import Effect
from fleetops.fleets.models import DEFAULT_RULES, Fleet
from fleetops.fleets.proposals import FURTHEST_AHEAD, Cancellation, Proposal
from fleetops.record.models import Entry, Kind
from fleetops.thread import summaries
from fleetops.thread.pages.links import Links

# The options that mean something only with a size.
OF_A_SIZE = {
    "ceiling": "--ceiling",
    "queue_target": "--queue-target",
    "begins": "--from",
    "ends": "--until",
    "rejected": "--rejected",
    "predict": "--predict",
    "expect_replicas": "--expect-replicas",
    "expect_within": "--expect-within",
    "advice": "--advice",
}


def moment(text: str) -> datetime | timedelta:
    with suppress(ArgumentTypeError):
        return common.duration(text.removeprefix("+"))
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
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--fixed", type=int, metavar="N", help="the number of replicas")
    size.add_argument("--floor", type=int, metavar="N", help="or the fewest, to autoscale; 0 lets it sleep")
    parser.add_argument("--ceiling", type=int, metavar="M", help="the most, with --floor")
    parser.add_argument(
        "--queue-target",
        type=common.seconds,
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
    common.add_text(parser, "why", "the reason, in Markdown, which is published", required=required)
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
    parser.add_argument(
        "--advice", metavar="ID", default="", help="the advice that predicted those two; `advise` prints it"
    )
    common.add_cites(parser)
    common.add_own_key(parser)


def request_in(options: dict[str, Any]) -> Proposal | Cancellation:
    if options["fixed"] is not None or options["floor"] is not None:
        return proposal_in(options)
    if not options["cancel"]:
        raise Refusal("Give a size, with --fixed or with --floor and --ceiling, or give --cancel N.")
    if given := [flag for name, flag in OF_A_SIZE.items() if options[name] not in (None, "", [])]:
        raise Refusal(f"{given[0]} needs a size. To cancel, give only --cancel and --why.")
    return Cancellation(options["cancel"], options["why"], options["cite"])


def proposal_in(options: dict[str, Any], by_default: int = 0) -> Proposal:
    floor, ceiling, begins, ends = (options[name] for name in ("floor", "ceiling", "begins", "ends"))
    if (floor is None) != (ceiling is None):
        raise Refusal("--floor and --ceiling go together, in place of --fixed.")
    now, target_s = timezone.now(), options["queue_target"]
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
        queue_target_s=DEFAULT_RULES.queue_target_s if target_s is None else target_s,
        begins=begins,
        ends=ends,
        cancels=options.get("cancel", ()),
        expected_replicas=options["expect_replicas"],
        expected_within_percent=options["expect_within"],
        advice=options["advice"],
    )


def describe(fleet: Fleet, entry: Entry) -> str:
    lines, timeline = [describe_stated(entry.seq, entry.content, settings.PUBLIC_URL)], fleet.timeline()
    if entry.body.kind == Kind.CANCELLATION:
        in_force = timeline.in_force
        lines.append(f"Entry {in_force.entry_id} stays in force, with {summaries.replicas(in_force.size)}.")
    elif not fleet.backend.routed_here and not fleet.removed_at:
        lines.append("The fleet is only observed, so this resizes nothing. Apply the size where it runs.")
    lines += [
        f"Entry {other.entry_id} is still to come, at {other.begins_at:%d %b %H:%M} UTC. "
        f"To call it off: decide {fleet} --cancel {other.entry_id} --why TEXT"
        for other in timeline.scheduled
        if other.entry_id != entry.seq
    ]
    if not entry.body.public:
        lines.append("It is withheld from strangers.")
    return "\n".join(lines)


def describe_stated(seq: int, body: dict[str, Any], site: str) -> str:
    name, link = body["fleet"]["name"], Links(site).entry(seq)
    if body["kind"] == Kind.CANCELLATION:
        return f"Entry {seq} cancels {summaries.decisions(body['cancels'])} on {name}: {link}"
    size = body["size"]
    said = f"fixes {name} at {summaries.replicas(size)}"
    if size["floor"] < size["ceiling"]:
        target = durations.describe(body["queue_target_s"], exact=True)
        said = f"autoscales {name} from {summaries.replicas(size)}, for a queue time under {target}"
    displaced = []
    for each in body["displaces"]:
        later = body["from"] and each["effect"] != Effect.CANCELS
        displaced.append(f"{'When it begins, it' if later else 'It'} {each['effect']} entry {each['entry']}.")
    return "\n".join([f"Entry {seq} {said}{summaries.period(body)}: {link}", *displaced])
