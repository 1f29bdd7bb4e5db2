"""What is wrong, on which replica, and what the fleet is doing about it. The worst comes first."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from fleetops.dashboards import remediation
from fleetops.dashboards.failure_causes import listed
from fleetops.fleets.models import LOCAL_NODE, Alert
from fleetops.fleets.snapshot import FAILURES_RECENT_FOR, LATEST_S, FleetSnapshot, SiteSnapshot
from serving.protocol.messages import ReplicaState
from serving.router.metrics.meter import CLIENTS_OWN

CRASH_LOOP_FAILURES = 3
RECOVERED_AFTER = timedelta(minutes=2)
REPLICAS_NAMED = 3
FAILED_SHARE_ALLOWED = 0.01
NONE_READY = "No replica is ready. "
# Every other kind of alert is urgent.
WARNINGS = (Alert.NO_ROOM, Alert.UPDATE_UNDONE, Alert.CANNOT_POLL, Alert.SIZE_DIFFERS, Alert.CANNOT_PUBLISH)


@dataclass(frozen=True)
class DashboardAlert:
    # Clients are being hurt, or nothing is watching over them.
    urgent: bool
    what: str
    doing: str
    fleet: str = ""
    replica: str = ""
    node: str = ""
    at_the_ceiling: bool = False


def alerts_in(scene: SiteSnapshot, *, with_nodes: bool) -> list[DashboardAlert]:
    found = [*site_alerts(scene), *(_of_the_nodes(scene) if with_nodes else ())]
    found += [each for condition in scene.fleets for each in _of_a_fleet(scene, condition)]
    return sorted(found, key=lambda each: not each.urgent)


def site_alerts(scene: SiteSnapshot) -> Iterator[DashboardAlert]:
    if scene.outage:
        yield DashboardAlert(True, scene.outage, remediation.to_an_outage(scene))
    elif scene.routed and not scene.nodes:
        yield DashboardAlert(
            True, "No node has joined.", "No replica starts until `fleetops node` runs on a host."
        )
    if scene.samples_are_stale:
        since = f" since {scene.sampled_at:%-d %b %H:%M:%S} UTC" if scene.sampled_at else " yet"
        yield DashboardAlert(
            False,
            f"The figures are stale: no sample was taken{since}.",
            "The routers keep their counts for up to an hour, to fill the gap.",
        )


def _of_the_nodes(scene: SiteSnapshot) -> Iterator[DashboardAlert]:
    for name, seen in scene.nodes.items():
        if seen.state == "lost":
            yield DashboardAlert(
                False,
                "The node is lost.",
                "Any replica that it ran is replaced once another node has room.",
                node=name,
            )
        elif name != LOCAL_NODE and seen.state == "silent":
            yield DashboardAlert(
                False,
                "The node has stopped reporting.",
                "Its replicas serve on while they answer. After a minute they move to any node with room.",
                node=name,
            )


def _of_a_fleet(scene: SiteSnapshot, own: FleetSnapshot) -> Iterator[DashboardAlert]:
    name, alerts, response = own.fleet.name, own.fleet.alerts, remediation.of_the_fleet(scene, own)
    is_empty = own.fleet.backend.routed_here and own.wanted > 0 and not own.ready
    if is_empty and Alert.CANNOT_START not in alerts:
        # A listed server that does not answer is starting too, with that as its reason.
        is_starting = any(not each.reason for each in own.in_state(ReplicaState.STARTING))
        is_only_waking = is_starting and not (own.failures or own.in_state(ReplicaState.EJECTED))
        yield DashboardAlert(not is_only_waking, NONE_READY.strip(), response, name)
    for kind, text in alerts.items():
        yield DashboardAlert(
            kind not in WARNINGS,
            NONE_READY * (is_empty and kind == Alert.CANNOT_START) + text,
            remediation.to_an_alert(scene, own, kind),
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
        yield DashboardAlert(count >= CRASH_LOOP_FAILURES and not is_over, what, doing, name, latest.id)
    ailing = [each for each in own.replicas if each.state == ReplicaState.EJECTED]
    ailing += [
        each for each in own.in_state(ReplicaState.STARTING) if each.reason and own.fleet.backend.server_urls
    ]
    named, unnamed = ailing[:REPLICAS_NAMED], len(ailing) - REPLICAS_NAMED
    for each in named:
        more = (
            f" So {'is' if unnamed == 1 else 'are'} {unnamed} more."
            if unnamed > 0 and each is named[-1]
            else ""
        )
        doing = f"Its requests go to the {own.ready} ready. " if own.ready else ""
        doing += remediation.to_an_ejection(scene, each)
        yield DashboardAlert(False, f"It is out of rotation.{more} {each.reason}", doing, name, each.id)
    yield from _of_its_failed_requests(own, response)
    if Alert.CEILING not in alerts:
        yield from _of_its_late_requests(own, response, is_empty=is_empty)


def _of_its_failed_requests(own: FleetSnapshot, response: str) -> Iterator[DashboardAlert]:
    if own.recent.failed_share <= FAILED_SHARE_ALLOWED:
        return
    recent = own.recent
    causes = listed({cause: count for cause, count in recent.errors.items() if cause not in CLIENTS_OWN})
    what = f"{recent.failed:,} of the last five minutes' {recent.total:,} requests failed: {causes}."
    if worst := max(recent.faults_by_replica, key=recent.faults_by_replica.__getitem__, default=""):
        what += " This replica failed the most attempts."
    # With no fresh sample, nothing shows that it is over.
    is_over = not (own.latest.failed or own.latest.is_gap)
    doing = f"None has failed in the last {LATEST_S} s. {response}" if is_over else response
    yield DashboardAlert(not is_over, what, doing, own.fleet.name, worst)


def _of_its_late_requests(own: FleetSnapshot, response: str, *, is_empty: bool) -> Iterator[DashboardAlert]:
    target_s, said = own.decision.queue_target_s, []
    # With no replica ready, that is the news.
    if is_late_now := own.longest_wait_s > target_s and not is_empty:
        said.append(
            f"A request has been queued for {own.longest_wait_s:,.1f} s, over the target of {target_s:g} s."
        )
    if own.recent.misses_target:
        said.append(
            f"{own.recent.late:,} of the last five minutes' {own.recent.total:,} requests waited longer than "
            f"{target_s:g} s, or got no slot."
        )
    if said:
        yield DashboardAlert(is_late_now, " ".join(said), response, own.fleet.name)
