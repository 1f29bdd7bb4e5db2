"""Builds the charts of a fleet that this site routes to, and of one of its replicas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import msgspec
from django.db.models import Func, JSONField

from fleetops.dashboards.charts.decisions import DecidedSeries
from fleetops.dashboards.charts.panels import Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.failure_causes import causes_among, label_of
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.rollups import Totals
from fleetops.fleets.models import Replica
from serving.router.metrics.meter import percentiles_ms

PERCENTS = (50, 95, 99)

Amount = Callable[[Totals], float]


class Steps:
    """Turns the totals of each step of a window into lines and panels."""

    def __init__(self, totals: Sequence[Totals]) -> None:
        self.totals, self.total = totals, rollups.sum_of(totals)
        self._gaps = [each.is_gap for each in (*totals, self.total)]

    def line(self, name: str, figure: Callable[[Totals], float | None]) -> Line:
        pairs = zip((*self.totals, self.total), self._gaps, strict=True)
        *values, overall = (None if is_gap else figure(each) for each, is_gap in pairs)
        return Line(name, values, overall)

    def rate(self, name: str, amount: Amount, per_s: int = 1) -> Line:
        return self.line(name, lambda each: each.rate(amount(each), per_s))

    def split_if_assumed(self, name: str, figure: Callable[[Totals], float | None], bound: str) -> list[Line]:
        """Moves the steps in which a replica's limit was unknown to a line that is named as a bound.

        The name goes wherever the figures do: to the legend, the CSV and a published lesson.
        """
        if not self.total.assumed_slot_s:
            return [self.line(name, figure)]
        known = Steps([Totals() if each.assumed_slot_s else each for each in self.totals])
        assumed = Steps([each if each.assumed_slot_s else Totals() for each in self.totals])
        bounded = assumed.line(f"{name}, {bound}", figure)
        return [bounded] if known.total.is_gap else [known.line(name, figure), bounded]

    def percentile_panel(self, key: str, title: str, histogram: str, bounds: Sequence[Line] = ()) -> Panel:
        rows = [percentiles_ms(getattr(each, histogram), PERCENTS) for each in (*self.totals, self.total)]
        lines = []
        for percent, column in zip(PERCENTS, zip(*rows, strict=True), strict=True):
            *values, overall = (each and each / 1000 for each in column)
            lines.append(Line(f"p{percent}", values, overall))
        return Panel(key, title, "s", lines, bounds)

    def rate_panel(self, key: str, title: str, unit: str, per_s: int, amounts: Mapping[str, Amount]) -> Panel:
        rates = [self.rate(name, amount, per_s) for name, amount in amounts.items()]
        counts = [self.line(name, amount) for name, amount in amounts.items()]
        seconds = self.line("seconds measured", lambda each: each.measured_s)
        return Panel(key, title, unit, rates, counts=[*counts, seconds])


def fleet_panels(steps: Steps, decided: DecidedSeries) -> list[Panel]:
    total = steps.total
    service_s = (total.busy_slot_s + total.cut_short_s) / total.admitted if total.admitted else 0

    def demand_slot_s(each: Totals) -> float:
        """The work that was done, plus the work that arrived and found no slot or was cut short."""
        return max(0, each.busy_slot_s + each.cut_short_s + each.unplaced * service_s)

    ready = Line(
        "ready", [each.mean_ready_replicas for each in steps.totals], steps.total.mean_ready_replicas
    )
    slots = [steps.rate("demand", demand_slot_s), *_ready_slots(steps)]
    busy = steps.split_if_assumed("busy", lambda each: each.utilization_percent, "at least")
    tokens = {"prompt": attrgetter("prompt_tokens"), "completion": attrgetter("completion_tokens")}
    return [
        _requests_panel(steps),
        steps.percentile_panel("queue-time", "Queue time", "queue_times", decided.target),
        Panel("replicas", "Replicas", "replicas", [ready], decided.size),
        Panel("demand", "Demand", "slots", slots),
        Panel("utilization", "Utilization", "% of capacity", busy),
        steps.percentile_panel("first-token", "Time to first token", "first_tokens"),
        steps.percentile_panel("latency", "Latency", "latencies"),
        steps.rate_panel("tokens", "Tokens", "tokens a second", 1, tokens),
        *_engine_panels(steps),
    ]


def _ready_slots(steps: Steps) -> list[Line]:
    return steps.split_if_assumed("ready", lambda each: each.rate(each.heard_slot_s), "at most")


def _engine_panels(steps: Steps) -> Iterator[Panel]:
    """Only the charts for which there are figures in this window."""

    def percent_line(name: str, share: str) -> Line:
        shares = (getattr(each, share) for each in (*steps.totals, steps.total))
        *values, overall = (each and 100 * each for each in shares)
        return Line(name, values, overall)

    if steps.total.engine_queue_s:
        inside = percent_line("share of queue time", "engine_queue_share")
        yield Panel("engine-queue", "Waiting inside engines", "%", [inside])
    if steps.total.kv_measured_s:
        yield Panel("kv-cache", "KV cache", "%", [percent_line("in use", "kv_usage")])
    if steps.total.cache_queried_tokens:
        counts = [
            Line(name, [getattr(each, field) if each.has_engine_figures else None for each in steps.totals])
            for name, field in (
                ("tokens looked up", "cache_queried_tokens"),
                ("tokens found", "cached_tokens"),
            )
        ]
        hits = percent_line("share of prompt tokens", "cached_share")
        yield Panel("prefix-cache", "Prefix-cache hits", "%", [hits], counts=counts)
    if steps.total.preemptions:
        preempted = {"preemptions": attrgetter("preemptions")}
        yield steps.rate_panel("preemptions", "Preemptions", "preemptions a minute", 60, preempted)


def _requests_panel(steps: Steps) -> Panel:
    """Its CSV also splits the requests into those answered, and the rest by cause."""

    def cause_line(cause: str) -> Line:
        return steps.line(label_of(cause), lambda each: each.errors.get(cause, 0))

    amounts: dict[str, Amount] = {
        "requests": lambda each: each.total,
        "errors": lambda each: each.failed,
        "client errors": lambda each: each.total - each.answered - each.failed,
    }
    panel = steps.rate_panel("requests", "Requests", "requests a minute", 60, amounts)
    causes = map(cause_line, causes_among([steps.total.errors]))
    answered = steps.line("answered", attrgetter("answered"))
    retries = steps.line("retries by clients", attrgetter("client_retries"))
    return replace(panel, counts=[*panel.counts, answered, *causes, retries])


def replica_panels(replica: Replica, window: Window) -> list[Panel]:
    totals = [Totals() for _ in window.edges[1:]]
    samples = rollups.samples_in([replica.fleet_id], window.edges[0], window.edges[-1])
    own_counts = _JsonMember("by_replica", replica.id)
    for began, ended, is_measured, counts in samples.values_list(
        "started_at", "ended_at", "heard", own_counts
    ):
        if counts:
            sampled = msgspec.convert(counts, Totals)
            sampled.heard_s = (ended - began).total_seconds() if is_measured else 0
            sampled.heard_slot_s = sampled.ready_slot_s
            totals[rollups.step_index(window.edges, ended.timestamp())].add(sampled)
    steps = Steps(totals)
    slots = [steps.rate("busy", attrgetter("busy_slot_s")), *_ready_slots(steps)]
    amounts = {"requests": attrgetter("total"), "failed attempts": attrgetter("faults")}
    return [
        Panel("utilization", "Load", "slots", slots),
        steps.rate_panel("requests", "Requests", "requests a minute", 60, amounts),
        steps.percentile_panel("latency", "Latency", "latencies"),
        *_engine_panels(steps),
    ]


class _JsonMember(Func):
    """Selects one member of a JSON object. Django's own lookup takes an all-digit name for an array index."""

    output_field = JSONField()

    def __init__(self, field: str, name: str) -> None:
        super().__init__(field)
        self._name = name

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        column, params = compiler.compile(self.source_expressions[0])
        if connection.vendor == "sqlite":
            return f"json_extract({column}, %s)", (*params, f'$."{self._name}"')
        return f"({column} -> %s::text)", (*params, self._name)
