"""Requests and tokens, by key."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from django.utils import timezone

from fleetops.access.models import ApiKey, Restraint
from fleetops.dashboards.charts.panels import Cell, Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.failure_causes import causes_among, in_words
from fleetops.fleets.metrics import rollups, unrouted
from fleetops.fleets.metrics.rollups import UsageByKey
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.times import stamp
from serving.router.metrics.meter import KeyUsage

KEYS_CHARTED = 3


@dataclass(frozen=True)
class Row:
    # None for requests that were refused before a fleet was known for them, and for those with no valid key.
    fleet: Fleet | None
    key: ApiKey | None
    use: KeyUsage
    # Of its fleet's busy time.
    slot_percent: float
    restraint: Restraint | None

    @property
    def key_id(self) -> str:
        return self.key.id if self.key else ""

    @property
    def unanswered(self) -> int | None:
        """None if the outcome of some is not known."""
        return None if "unknown" in self.use.unanswered else self.use.total - self.use.answered


def usage_of(
    fleets: Sequence[Fleet], since: float, until: float, *, with_unrouted: bool = False
) -> list[Row]:
    """Most busy time first. A key that is throttled or paused is listed even if it has not called."""
    by_id, totals = {fleet.id: fleet for fleet in fleets}, defaultdict[str, UsageByKey](dict)
    for fleet_id, _, uses in rollups.usage_slices(by_id.keys(), since, until, DAY_S):
        rollups.add_usage(totals[fleet_id], uses)
    if with_unrouted:
        totals[""] = unrouted.between(since, until)
    live = [fleet.id for fleet in fleets if not fleet.removed_at]
    in_force = Restraint.objects.filter(fleet_id__in=live, until__gt=timezone.now(), key__revoked_at=None)
    restraints = {(each.fleet_id, each.key_id): each for each in in_force}
    for fleet_id, key_id in restraints:
        totals[fleet_id].setdefault(key_id, KeyUsage())
    keys = ApiKey.objects.select_related("user").in_bulk(
        {key_id for uses in totals.values() for key_id in uses}
    )
    rows = []
    for fleet_id, uses in totals.items():
        fleet, busy_s = by_id.get(fleet_id), sum(use.slot_s for use in uses.values()) or 1
        rows += [
            Row(fleet, keys.get(key_id), use, 100 * use.slot_s / busy_s, restraints.get((fleet_id, key_id)))
            for key_id, use in uses.items()
        ]
    return sorted(rows, key=lambda each: (-each.use.slot_s, -each.use.total, each.key_id))


def table_of(rows: Sequence[Row]) -> list[Sequence[Cell]]:
    """A row's requests are those answered, those refused by its limits, and those of each other cause."""
    causes = [each for each in causes_among(row.use.unanswered for row in rows) if each != "key_limit"]
    headings = (
        *("fleet", "key", "owner", "label", "requests", "refused by its limits"),
        *("prompt tokens", "completion tokens", "slot-seconds", "fleet removed at", "answered"),
        *map(in_words, causes),
    )

    def cells(row: Row) -> list[Cell]:
        fleet, key, use, unanswered = row.fleet, row.key, row.use, row.use.unanswered
        return [
            fleet.name if fleet else None,
            *((key.id, key.user.username, key.label) if key else (None, None, None)),
            *(use.total, use.limited, use.prompt_tokens, use.completion_tokens, use.slot_s),
            stamp(fleet.removed_at.timestamp()) if fleet and fleet.removed_at else None,
            use.answered,
            *(unanswered.get(cause, 0) for cause in causes),
        ]

    return [headings, *map(cells, rows)]


def usage_panels(fleet: Fleet, window: Window, rows: Sequence[Row]) -> list[Panel]:
    """Of the keys with the most busy time. Their downloads count the other keys too."""
    steps: list[UsageByKey] = [{} for _ in window.edges[1:]]
    for _, at, uses in rollups.usage_slices([fleet.id], window.edges[0], window.edges[-1], window.source_s):
        rollups.add_usage(steps[rollups.step_index(window.edges, at)], uses)
    totals = rollups.totals_by_step(fleet.id, window.edges, window.source_s)
    seconds = [each.measured_s for each in totals]
    whole = rollups.sum_of(totals)
    charted = {f"{key.label or key.user} {key.id}": key.id for row in rows[:KEYS_CHARTED] if (key := row.key)}

    def panel(name: str, title: str, unit: str, per_s: int, amount: Callable[[KeyUsage], int]) -> Panel:
        def counted(label: str, key_ids: set[str]) -> Line:
            sums = (sum(amount(uses[each]) for each in key_ids & uses.keys()) for uses in steps)
            return Line(label, [None if s is None else n for n, s in zip(sums, seconds, strict=True)])

        def rate(line: Line) -> Line:
            values = [each.rate(n or 0, per_s) for n, each in zip(line.values, totals, strict=True)]
            return Line(line.name, values, whole.rate(sum(filter(None, line.values)), per_s))

        counts = [counted(label, {key_id}) for label, key_id in charted.items()]
        others = counted("other keys", {each for uses in steps for each in uses} - {*charted.values()})
        exact = [*counts, others, Line("seconds measured", seconds)]
        return Panel(name, title, unit, [*map(rate, counts)], counts=exact)

    return [
        panel("requests", "Requests", "requests a minute", 60, lambda use: use.total),
        panel(
            "tokens", "Tokens", "tokens a second", 1, lambda use: use.prompt_tokens + use.completion_tokens
        ),
    ]
