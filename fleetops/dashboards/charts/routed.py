"""The charts of a fleet that this site routes to, and of one of its replicas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from django.db.models import Func, JSONField

from fleetops.dashboards.charts.decisions import DecidedSeries
from fleetops.dashboards.charts.panels import Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.failure_causes import causes_among, in_words
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.rollups import Totals
from fleetops.fleets.models import Replica
from serving.router.metrics.meter import percentiles_ms

PERCENTS = (50, 95, 99)

Amount = Callable[[Totals], float]


class Steps:
    def __init__(self, slices: Sequence[Totals]) -> None:
        self.slices, self.total = slices, rollups.sum_of(slices)
        self._known = [None if each.is_gap else each for each in (*slices, self.total)]

    def line(self, name: str, figure: Callable[[Totals], float | None]) -> Line:
        *values, overall = (None if each is None else figure(each) for each in self._known)
        return Line(name, values, overall)

    def rate(self, name: str, amount: Amount, per_s: int = 1) -> Line:
        """Over the time in which someone was counting."""
        return self.line(name, lambda each: each.rate(amount(each), per_s))

    def times(self, key: str, title: str, histogram: str, bounds: Sequence[Line] = ()) -> Panel:
        found = [percentiles_ms(getattr(each, histogram), PERCENTS) for each in (*self.slices, self.total)]
        lines = []
        for percent, column in zip(PERCENTS, zip(*found, strict=True), strict=True):
            *values, overall = (each and each / 1000 for each in column)
            lines.append(Line(f"p{percent}", values, overall))
        return Panel(key, title, "s", lines, bounds)

    def counts(self, name: str, title: str, unit: str, per_s: int, amounts: dict[str, Amount]) -> Panel:
        exact = {**amounts, "seconds measured": lambda each: each.measured_s or 0}
        rates = [self.rate(line, amount, per_s) for line, amount in amounts.items()]
        return Panel(name, title, unit, rates, counts=[self.line(*each) for each in exact.items()])


def fleet_panels(steps: Steps, decided: DecidedSeries) -> list[Panel]:
    service_s = steps.total.busy_slot_s / steps.total.admitted if steps.total.admitted else 0

    def demand_slot_s(each: Totals) -> float:
        """The work that was done, and that which arrived and found no slot."""
        return max(0, each.busy_slot_s + each.unplaced * service_s)

    *ready, mean_ready = (each.mean_ready_replicas for each in (*steps.slices, steps.total))
    slots = [steps.rate("demand", demand_slot_s), steps.rate("ready", lambda each: each.heard_slot_s)]
    tokens: dict[str, Amount] = {
        "prompt": lambda each: each.prompt_tokens,
        "completion": lambda each: each.completion_tokens,
    }
    return [
        _requests_panel(steps),
        steps.times("queue-time", "Queue time", "queue_times", decided.target),
        Panel("replicas", "Replicas", "replicas", [Line("ready", ready, mean_ready)], decided.size),
        Panel("demand", "Demand", "slots", slots),
        Panel(
            "utilization",
            "Utilization",
            "% of capacity",
            [steps.line("busy", lambda each: each.utilization_percent)],
        ),
        steps.times("first-token", "First token", "first_tokens"),
        steps.times("latency", "Latency", "latencies"),
        steps.counts("tokens", "Tokens", "tokens a second", 1, tokens),
    ]


def _requests_panel(steps: Steps) -> Panel:
    """Its download splits the requests into those answered, and the rest by cause."""

    def of_cause(cause: str) -> Line:
        return steps.line(in_words(cause), lambda each: each.errors.get(cause, 0))

    amounts: dict[str, Amount] = {
        "requests": lambda each: each.total,
        "errors": lambda each: each.failed,
        "client errors": lambda each: each.total - each.answered - each.failed,
    }
    panel = steps.counts("requests", "Requests", "requests a minute", 60, amounts)
    causes = map(of_cause, causes_among([steps.total.errors]))
    return replace(panel, counts=[*panel.counts, steps.line("answered", lambda each: each.answered), *causes])


def replica_panels(replica: Replica, window: Window) -> list[Panel]:
    slices = [Totals() for _ in window.edges[1:]]
    samples = rollups.samples_in([replica.fleet_id], window.edges[0], window.edges[-1])
    for began, ended, heard, own in samples.values_list(
        "started_at", "ended_at", "heard", _Member("by_replica", replica.id)
    ):
        if own:
            sampled = msgspec.convert(own, Totals)
            sampled.heard_s = heard * (ended - began).total_seconds()
            sampled.heard_slot_s = sampled.ready_slot_s
            slices[rollups.step_index(window.edges, ended.timestamp())].absorb(sampled)
    steps = Steps(slices)
    slots = [
        steps.rate("busy", lambda each: each.busy_slot_s),
        steps.rate("ready", lambda each: each.heard_slot_s),
    ]
    amounts: dict[str, Amount] = {
        "requests": lambda each: each.total,
        "failed attempts": lambda each: each.faults,
    }
    return [
        Panel("utilization", "Load", "slots", slots),
        steps.counts("requests", "Requests", "requests a minute", 60, amounts),
        steps.times("latency", "Latency", "latencies"),
    ]


class _Member(Func):
    """Of a JSON object. Django's own lookup takes a name that is all digits for a place in an array."""

    output_field = JSONField()

    def __init__(self, field: str, name: str) -> None:
        super().__init__(field)
        self._name = name

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **more: Any) -> Any:
        column, values = compiler.compile(self.source_expressions[0])
        if connection.vendor == "sqlite":
            return f"json_extract({column}, %s)", (*values, f'$."{self._name}"')
        return f"({column} -> %s::text)", (*values, self._name)
