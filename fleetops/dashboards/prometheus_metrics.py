"""/metrics. Every figure comes from the database or Redis, so every web worker gives the same.

Labels are fleets, nodes and words from fixed lists: never a replica or a key.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, product

from django.conf import settings
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetops.access.permissions import FleetScope
from fleetops.dashboards.failure_causes import UNROUTED_CAUSES, causes_among
from fleetops.fleets.metrics import rollups, unrouted
from fleetops.fleets.metrics.rollups import Totals
from fleetops.fleets.models import Alert, Fleet
from fleetops.fleets.snapshot import FleetSnapshot, SiteSnapshot
from serving.protocol.messages import ReplicaState
from serving.router.metrics.meter import BUCKET_BOUNDS_MS, CLIENTS_OWN, KeyUsage

LIVE_STATES = [state for state in ReplicaState if state != ReplicaState.STOPPED]
NODE_STATES = ("ready", "drained", "stopping", "silent", "lost")
DECIDED: dict[str, tuple[str, Callable[[FleetSnapshot], float | None]]] = {
    "floor_replicas": ("The floor of the decision in force.", lambda own: own.decision.floor),
    "ceiling_replicas": ("The ceiling of the decision in force.", lambda own: own.decision.ceiling),
    "queue_target_seconds": (
        "What 99% of queue times should stay under.",
        lambda own: own.decision.queue_target_s,
    ),
}
GAUGES: dict[str, tuple[str, Callable[[FleetSnapshot], float | None]]] = {
    "wanted_replicas": ("The replicas that the fleet should have now.", lambda own: own.wanted),
    "needed_replicas": ("The replicas that its traffic needs, whatever the ceiling.", lambda own: own.needed),
    "recently_failed_replicas": (
        "Replicas that stopped unasked in the last ten minutes.",
        lambda own: len(own.failures),
    ),
    "queued_requests": ("Requests that wait for a slot.", lambda own: own.queued),
    "in_flight_requests": ("Requests that hold a slot.", lambda own: own.in_flight),
}
# Each with its field of a Totals.
COUNTERS = {
    "late_requests": ("Requests that waited longer than the target, or were turned away.", "late"),
    "failed_attempts": ("Attempts that a replica failed, even if another then answered.", "faults"),
    "prompt_tokens": ("Tokens read.", "prompt_tokens"),
    "completion_tokens": ("Tokens written.", "completion_tokens"),
    "busy_slot_seconds": ("Time that requests held slots.", "busy_slot_s"),
    "ready_slot_seconds": ("Time that slots were in rotation.", "ready_slot_s"),
    "scalings": ("Changes in the replicas wanted.", "scalings"),
    "ejections": ("Times that a replica was taken out of rotation.", "ejections"),
}
HISTOGRAMS = {
    "queue_time_seconds": ("From a request's arrival until it has a slot.", "queue_times", "queue_s"),
    "first_token_seconds": (
        "From a streamed request's arrival until its first token.",
        "first_tokens",
        "first_token_s",
    ),
    "latency_seconds": ("From a request's arrival until its whole answer.", "latencies", "latency_s"),
}


class Exposition(Collector):
    def __init__(self, held: FleetScope) -> None:
        self._held = held
        self._scene = SiteSnapshot(list(Fleet.objects.live().within(held)))
        self._routed = self._scene.routed
        # By name, with those of removed fleets: their requests stay in the site's totals.
        names, self._totals = Fleet.objects.within(held).names(), defaultdict[str, Totals](Totals)
        for fleet_id, total in rollups.all_time(names).items():
            self._totals[names[fleet_id]].absorb(total)
        for each in self._routed:
            self._totals.setdefault(each.fleet.name, Totals())
        self._unrouted = unrouted.all_time() if held.everywhere else None

    def collect(self) -> Iterator[Metric]:
        for part in (self._site, self._fleets, self._requests, self._traffic):
            yield from part()

    def _site(self) -> Iterator[Metric]:
        scene = self._scene
        info = _gauge("site_info", "Always 1. Alerts take their link from it.", "dashboard")
        info.add_metric([f"{settings.PUBLIC_URL}/dashboard/"], 1)
        yield info
        for name, meaning, is_up in (
            ("redis_up", "Whether Redis answers.", scene.has_redis),
            (
                "control_loop_up",
                "Whether the control loop has lately stepped, and sampled.",
                scene.has_controller and not scene.samples_are_stale,
            ),
        ):
            yield GaugeMetricFamily(f"fleetops_{name}", meaning, value=is_up)
        # A node tells of every fleet.
        if self._held.everywhere:
            nodes = _gauge("node_state", "1 for the state that a node is in.", "node", "state")
            for (name, seen), state in product(scene.nodes.items(), NODE_STATES):
                nodes.add_metric([name, state], seen.state == state)
            yield nodes

    def _fleets(self) -> Iterator[Metric]:
        info = _gauge("fleet_info", "Always 1. Alerts take their link from it.", "fleet", "dashboard")
        alerts = _gauge("alert", "1 while the fleet has this alert.", "fleet", "kind")
        replicas = _gauge("replicas", "Replicas, by state.", "fleet", "state")
        for own in self._scene.fleets:
            info.add_metric([own.fleet.name, own.fleet.dashboard_url], 1)
            for kind in dict.fromkeys([*map(str, Alert), *own.fleet.alerts]):
                alerts.add_metric([own.fleet.name, kind], kind in own.fleet.alerts)
        for own, state in product(self._routed, LIVE_STATES):
            replicas.add_metric([own.fleet.name, state.value], len(own.in_state(state)))
        yield from (info, alerts, replicas)
        for gauges, conditions in ((DECIDED, self._scene.fleets), (GAUGES, self._routed)):
            for name, (meaning, figure) in gauges.items():
                gauge = _gauge(name, meaning, "fleet")
                for own in conditions:
                    # Silence is a gap, and not a zero.
                    if (value := figure(own)) is not None:
                        gauge.add_metric([own.fleet.name], value)
                yield gauge

    def _requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "fleetops_requests", "Requests that have ended, by how.", labels=["fleet", "outcome"]
        )
        unanswered = CounterMetricFamily(
            "fleetops_unanswered_requests",
            "Requests with no whole answer, by why.",
            labels=["fleet", "cause"],
        )
        for fleet, total in self._totals.items():
            for outcome, count in _outcomes(total).items():
                requests.add_metric([fleet, outcome], count)
            for cause in causes_among([total.errors]):
                unanswered.add_metric([fleet, cause], total.errors.get(cause, 0))
        yield from (requests, unanswered)
        if self._unrouted is not None:
            meaning = "Requests that were refused before a fleet was known for them, by why."
            refused, every = (
                CounterMetricFamily("fleetops_unrouted_requests", meaning, labels=["cause"]),
                KeyUsage(),
            )
            for use in self._unrouted.values():
                every.absorb(use)
            for cause in causes_among([every.errors], UNROUTED_CAUSES):
                refused.add_metric([cause], every.errors.get(cause, 0))
            yield refused

    def _traffic(self) -> Iterator[Metric]:
        for name, (meaning, field) in COUNTERS.items():
            counter = CounterMetricFamily(f"fleetops_{name}", meaning, labels=["fleet"])
            for fleet, total in self._totals.items():
                counter.add_metric([fleet], getattr(total, field))
            yield counter
        for name, (meaning, field, sum_field) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"fleetops_{name}", meaning, labels=["fleet"])
            for fleet in (each.fleet.name for each in self._routed):
                total = self._totals[fleet]
                histogram.add_metric([fleet], _buckets(getattr(total, field)), getattr(total, sum_field))
            yield histogram


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fleetops_{name}", meaning, labels=labels)


def _outcomes(total: Totals) -> dict[str, int]:
    unanswered = {cause: total.errors.get(cause, 0) for cause in CLIENTS_OWN} | {"failed": total.failed}
    return {"answered": total.answered} | unanswered


def _buckets(histogram: dict[str, int]) -> list[tuple[str, int]]:
    """The meter's last bucket has no upper bound."""
    bounds = [*(str(each / 1000) for each in BUCKET_BOUNDS_MS[:-1]), "+Inf"]
    return list(
        zip(bounds, accumulate(histogram.get(str(each), 0) for each in BUCKET_BOUNDS_MS), strict=True)
    )
