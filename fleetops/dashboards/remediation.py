"""What a fleet is doing about a concern. Each sentence is said only in the state that makes it true."""

import math
from datetime import timedelta

from fleetops.fleets.controller.replica_set import retry_at
from fleetops.fleets.models import LOCAL_NODE, Alert, Replica
from fleetops.fleets.snapshot import FleetSnapshot, SiteSnapshot
from serving.protocol.messages import ReplicaState

CHANGE_IS_NEWS_FOR = timedelta(minutes=5)
OUT_OF_DATE = "The states shown here may be out of date."
NO_CONTROL_LOOP = "No replica is started or replaced until the control loop runs again."
WHATEVER_THE_STATE = {
    Alert.UPDATE_UNDONE: "The update is not tried again by itself.",
    Alert.CANNOT_POLL: "Its figures have a gap until it is answered.",
    Alert.SIZE_DIFFERS: "This site only observes it, and resizes nothing.",
    Alert.CANNOT_PUBLISH: "This does not affect its requests or its replicas.",
}


def to_an_outage(scene: SiteSnapshot) -> str:
    if not scene.has_redis:
        return f"The routers keep serving with the replicas that they last knew. {OUT_OF_DATE}"
    if not scene.has_controller:
        return f"Ready replicas still get requests, but no replica is started or replaced. {OUT_OF_DATE}"
    if _is_lost(scene, LOCAL_NODE):
        return "Its replicas are replaced once another node has room."
    return "Its replicas still get requests, but nothing checks their health."


def of_the_fleet(scene: SiteSnapshot, own: FleetSnapshot) -> str:
    said = [_of_its_replicas(scene, own), _of_its_queue(own)]
    if (change := own.history.last_change) and change.before and scene.at - change.at < CHANGE_IS_NEWS_FOR:
        said.append(f"It went from {change.before} to {change.after} wanted at {change.at:%H:%M:%S} UTC.")
    return " ".join(filter(None, said))


def to_an_alert(scene: SiteSnapshot, own: FleetSnapshot, kind: str) -> str:
    if kind == Alert.CEILING:
        return f"It cannot grow by itself. {_of_its_queue(own)}".strip()
    if kind in WHATEVER_THE_STATE:
        return WHATEVER_THE_STATE[Alert(kind)]
    return of_the_fleet(scene, own) if own.fleet.backend.routed_here else ""


def to_an_ejection(scene: SiteSnapshot, replica: Replica) -> str:
    if not scene.has_controller:
        return NO_CONTROL_LOOP
    seen = scene.nodes.get(replica.node)
    if seen and seen.node.lost and replica.is_launched:
        return "It is replaced once another node has room."
    if (wish := scene.pending_operations.get(replica.id)) and wish.until:
        return "It returns when that time is over, if it is healthy."
    if not (seen and seen.report):
        return "Nothing checks its health, because its node does not report."
    said = "It returns when it passes a health check."
    return f"{said} After a minute of failing them, it is replaced." if replica.is_launched else said


def _of_its_replicas(scene: SiteSnapshot, own: FleetSnapshot) -> str:
    if not scene.has_controller:
        return NO_CONTROL_LOOP
    if Alert.STEP_FAILED in own.fleet.alerts:
        return "While its control step fails, its replicas may not be started, replaced or stopped."
    if not own.decision.ceiling and not own.wanted:
        return "The decision in force gives it no replicas."
    if starting := own.in_state(ReplicaState.STARTING):
        return _of_those_starting(scene, own, starting)
    if own.ready < own.wanted:
        return f"It has {own.ready} ready of the {own.wanted} that it wants. {_why_none_starts(scene, own)}"
    if not own.wanted:
        return "It is scaled to zero, and starts a replica when a request comes."
    if own.ready == own.wanted == own.decision.ceiling:
        return f"It has {own.ready} ready, which is all that its decision allows."
    return f"It has {own.ready} ready, and wants {'no more' if own.ready == own.wanted else own.wanted}."


def _of_those_starting(scene: SiteSnapshot, own: FleetSnapshot, starting: list[Replica]) -> str:
    if own.fleet.backend.server_urls:
        # No time is given: a server that keeps failing gets a new replica every minute.
        said = f"It waits for {len(starting)} of its servers to pass a health check."
        return f"{said} This site cannot start a server that runs elsewhere."
    waited_s = (scene.at - starting[0].ordered_at).total_seconds()
    if not any((seen := scene.nodes.get(each.node)) and seen.report for each in starting):
        return (
            f"It ordered {len(starting)}, the first {waited_s:.0f} s ago, from a node that does not report."
        )
    return f"{len(starting)} starting, the first for {waited_s:.0f} s."


def _why_none_starts(scene: SiteSnapshot, own: FleetSnapshot) -> str:
    if own.fleet.backend.server_urls:
        return "This site cannot start a server that runs elsewhere."
    if not any(seen.state == "ready" for seen in scene.nodes.values()):
        return "None is starting, because no node takes replicas."
    if Alert.NO_ROOM in own.fleet.alerts:
        return "None is starting, because no node has room."
    # An ejected replica keeps its place in the count, unless its node is lost.
    held = [each for each in own.in_state(ReplicaState.EJECTED) if not _is_lost(scene, each.node)]
    if own.ready + len(held) >= own.wanted:
        return "None is starting: it waits for those that are out of rotation."
    due_at = retry_at(own.fleet, own.fleet.as_before().replica_spec.digest) if own.failures else None
    if due_at and due_at > scene.at:
        wait_s = math.ceil((due_at - scene.at).total_seconds())
        return f"None is starting. The next attempt is due in {wait_s} s."
    return "None is starting."


def _is_lost(scene: SiteSnapshot, node: str) -> bool:
    return node in scene.nodes and scene.nodes[node].node.lost


def _of_its_queue(own: FleetSnapshot) -> str:
    if not own.queued:
        return "" if own.queued is None else "Its queue is empty."
    if own.queued >= own.fleet.queue_limit:
        return f"Its queue is full, at {own.queued:,}."
    if (earlier := own.earlier_queue) is None or earlier.length == own.queued:
        return f"Its queue holds {own.queued:,}."
    went = "grown" if own.queued > earlier.length else "shrunk"
    return f"Its queue has {went} from {earlier.length:,} to {own.queued:,} in {earlier.age_s} s."
