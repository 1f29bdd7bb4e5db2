"""What is wrong, on which replica, and what the fleet is doing about it. The worst comes first."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from fleetops.dashboards.scene import FAILURES_RECENT_FOR, Condition, Scene
from fleetops.fleets.models import LOCAL_NODE, Alert, Replica
from fleetops.fleets.status import OUTAGE_S
from serving.orders import State
from serving.router.meter import CLIENTS_OWN

CRASH_LOOP_FAILURES = 3
RECOVERED_AFTER = timedelta(minutes=2)
REPLICAS_NAMED = 3
FAILED_PERCENT_ALLOWED = 1
CHANGE_IS_NEWS_FOR = timedelta(minutes=5)
NONE_READY = "No replica is ready. "
UNSURE = "The states here may be out of date."
RESPONSES = {
    Alert.CEILING: "It cannot grow by itself.",
    Alert.NO_ROOM: "It starts one as soon as a node has room.",
    Alert.CANNOT_START: "It tries again, one at a time and at most a minute apart.",
    Alert.UPDATE_UNDONE: "It goes on with what it ran before.",
    Alert.CANNOT_POLL: "It asks again, and fills the gap once it is answered.",
    Alert.SIZE_DIFFERS: "This site only observes it, and resizes nothing.",
}


@dataclass(frozen=True)
class Concern:
    # Clients are being hurt, or nothing is watching over them.
    urgent: bool
    what: str
    doing: str
    fleet: str = ""
    replica: str = ""
    node: str = ""
    at_the_ceiling: bool = False


def concerns_in(scene: Scene, *, with_nodes: bool) -> list[Concern]:
    found = [*_of_the_site(scene), *(_of_the_nodes(scene) if with_nodes else ())]
    found += [each for condition in scene.conditions for each in _of_a_fleet(scene, condition)]
    return sorted(found, key=lambda each: not each.urgent)


def outages() -> list[Concern]:
    """Those that leave a state out of date, and an operation undone."""
    return list(_of_the_site(Scene([])))


def _of_the_site(scene: Scene) -> Iterator[Concern]:
    if not scene.has_redis:
        doing = "The routers serve on with the replicas that they last knew."
        yield Concern(True, "Redis does not answer.", f"{doing} {UNSURE}")
    elif not scene.has_control_loop:
        doing = "Requests are still served, but no replica is started or replaced."
        yield Concern(True, "The control loop is silent.", f"{doing} {UNSURE}")
    elif not scene.nodes and any(not each.fleet.observed for each in scene.conditions):
        yield Concern(True, "No node has joined.", "No replica starts until `fleetops node` runs on a host.")
    elif (own := scene.nodes.get(LOCAL_NODE)) and own.state == "silent":
        reported_at = own.last_report.at if own.last_report else 0
        if scene.at.timestamp() - reported_at > OUTAGE_S:
            yield Concern(
                True, "The node's keeper is silent.", "Its replicas serve on, and nobody watches them."
            )
    if scene.samples_are_stale:
        since = f" since {scene.sampled_at:%-d %b %H:%M:%S} UTC" if scene.sampled_at else " yet"
        yield Concern(
            False,
            f"The figures are stale: no sample was taken{since}.",
            "The routers keep their counts, to fill the gap.",
        )


def _of_the_nodes(scene: Scene) -> Iterator[Concern]:
    for name, seen in scene.nodes.items():
        if seen.state == "lost":
            yield Concern(
                False,
                "The node is lost.",
                "Its replicas are replaced on other nodes, where there is room.",
                node=name,
            )
        elif name != LOCAL_NODE and seen.state == "silent":
            yield Concern(
                False,
                "The node has stopped reporting.",
                "Its replicas serve on while they answer, and are replaced after a minute.",
                node=name,
            )


def _of_a_fleet(scene: Scene, own: Condition) -> Iterator[Concern]:
    name, alerts, response = own.fleet.name, own.fleet.alerts, _response(scene, own)
    is_empty = not own.fleet.observed and own.wanted > 0 and not own.ready
    if is_empty and Alert.CANNOT_START not in alerts:
        is_only_waking = own.in_state(State.STARTING) and not (own.failures or own.in_state(State.EJECTED))
        yield Concern(not is_only_waking, NONE_READY.strip(), response, name)
    for kind, text in alerts.items():
        yield Concern(
            kind in (Alert.CEILING, Alert.CANNOT_START),
            NONE_READY * (is_empty and kind == Alert.CANNOT_START) + text,
            RESPONSES.get(kind, ""),
            name,
            own.failures[0].id if own.failures and kind == Alert.CANNOT_START else "",
            at_the_ceiling=kind == Alert.CEILING,
        )
    if own.failures and Alert.CANNOT_START not in alerts:
        latest, count = own.failures[0], len(own.failures)
        more = f", which makes {count} in {FAILURES_RECENT_FOR.seconds // 60} minutes" * (count > 1)
        what = f"It failed at {latest.stopped_at:%H:%M:%S} UTC{more}. {latest.reason}"
        is_over = own.ready >= own.wanted and scene.at - (latest.stopped_at or scene.at) > RECOVERED_AFTER
        doing = "None has failed since. " * is_over + response
        yield Concern(count >= CRASH_LOOP_FAILURES and not is_over, what, doing, name, latest.id)
    ailing = [each for each in own.replicas if each.state == State.EJECTED]
    ailing += [each for each in own.in_state(State.STARTING) if each.reason and own.fleet.urls]
    for each in ailing[:REPLICAS_NAMED]:
        more = f" {len(ailing) - 1} more are out too." * (len(ailing) > REPLICAS_NAMED and each is ailing[0])
        doing = f"Its requests go to the {own.ready} ready. " * bool(own.ready) + _way_back(scene, each)
        yield Concern(False, f"It is out of rotation. {each.reason}{more}", doing, name, each.id)
    yield from _of_its_traffic(own, response)


def _of_its_traffic(own: Condition, response: str) -> Iterator[Concern]:
    recent, name = own.recent, own.fleet.name
    if own.failed_percent > FAILED_PERCENT_ALLOWED:
        causes = ", ".join(
            f"{count:,} {cause.replace('_', ' ')}"
            for cause, count in recent.errors.items()
            if cause not in CLIENTS_OWN
        )
        what = f"{own.failed_percent:.3g}% of the last five minutes' requests failed: {causes}."
        worst = max(recent.blamed, key=recent.blamed.__getitem__, default="")
        what += f" This replica failed the most attempts, {recent.blamed[worst]:,}." if worst else ""
        yield Concern(True, what, response, name, worst)
    if own.misses_target and Alert.CEILING not in own.fleet.alerts:
        what = (
            f"{own.late_percent:.3g}% of the last five minutes' requests waited longer than "
            f"{own.history.decision.queue_target_s:g} s, or were refused."
        )
        yield Concern(bool(own.queued), what, response, name)


def _response(scene: Scene, own: Condition) -> str:
    if starting := own.in_state(State.STARTING):
        waited_s = (scene.at - starting[0].ordered_at).total_seconds()
        said = f"{len(starting)} starting, the first for {waited_s:.0f} s."
    elif own.ready >= own.wanted:
        queue = {None: "", 0: ", and no queue"}.get(
            own.queued, f", and is working off a queue of {own.queued}"
        )
        said = f"It has the {own.wanted} ready that it wants{queue}."
    else:
        said = f"It has {own.ready} ready of the {own.wanted} that it wants. {_why_none_starts(own)}"
    if (change := own.history.last_change) and change.before and scene.at - change.at < CHANGE_IS_NEWS_FOR:
        said += f" It went from {change.before} to {change.after} at {change.at:%H:%M:%S} UTC."
    return said


def _why_none_starts(own: Condition) -> str:
    if Alert.NO_ROOM in own.fleet.alerts:
        return RESPONSES[Alert.NO_ROOM]
    if own.failures:
        return RESPONSES[Alert.CANNOT_START]
    return (
        "It waits for those that are out of rotation." if own.in_state(State.EJECTED) else "None is starting."
    )


def _way_back(scene: Scene, replica: Replica) -> str:
    if (seen := scene.nodes.get(replica.node)) and seen.node.lost:
        return "It is replaced on another node, where there is room."
    if (wish := scene.wishes.get(replica.id)) and wish.until:
        return "It returns when that time is over."
    return (
        "It is probed, and returns when it answers."
        + " After a minute of failing, it is replaced." * bool(replica.key)
    )
