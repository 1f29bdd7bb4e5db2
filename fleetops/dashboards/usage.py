"""Requests and tokens, by key."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from django.utils import timezone
from msgspec import structs

from fleetops.access.models import ApiKey, Restraint
from fleetops.dashboards.charts.downloads import Cell
from fleetops.dashboards.charts.panels import Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.fleets import rollups
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.fleets.rollups import Uses
from serving.router.meter import Use

KEYS_CHARTED = 3


@dataclass(frozen=True)
class Row:
    fleet: Fleet
    key: ApiKey
    use: Use
    # Of its fleet's busy time.
    slot_percent: float
    restraint: Restraint | None


def usage_of(fleets: Sequence[Fleet], since: float, until: float) -> list[Row]:
    """Heaviest first. A key that is throttled or paused is listed even if it has not called."""
    by_id, totals = {fleet.id: fleet for fleet in fleets}, defaultdict[str, Uses](dict)
    for fleet_id, _, uses in rollups.uses(by_id.keys(), since, until, DAY_S):
        rollups.absorb_uses(totals[fleet_id], uses)
    in_force = Restraint.objects.filter(fleet_id__in=by_id, until__gt=timezone.now(), key__revoked_at=None)
    restraints = {(each.fleet_id, each.key_id): each for each in in_force}
    for fleet_id, key_id in restraints:
        totals[fleet_id].setdefault(key_id, Use())
    keys = ApiKey.objects.select_related("user").in_bulk(
        {key_id for uses in totals.values() for key_id in uses}
    )
    rows = []
    for fleet_id, uses in totals.items():
        busy_s = sum(use.slot_s for use in uses.values()) or 1
        rows += [
            Row(
                by_id[fleet_id],
                keys[key_id],
                use,
                100 * use.slot_s / busy_s,
                restraints.get((fleet_id, key_id)),
            )
            for key_id, use in uses.items()
            if key_id in keys
        ]
    return sorted(rows, key=lambda each: (-each.use.slot_s, -each.use.requests, each.key.id))


def table_of(rows: Sequence[Row]) -> list[Sequence[Cell]]:
    headings = (
        "fleet",
        "key",
        "owner",
        "label",
        "requests",
        "refused by its limits",
        "prompt tokens",
        "completion tokens",
        "slot-seconds",
    )
    return [
        headings,
        *(
            (row.fleet.name, row.key.id, row.key.user.username, row.key.label, *structs.astuple(row.use))
            for row in rows
        ),
    ]


def usage_panels(fleet: Fleet, window: Window, rows: Sequence[Row]) -> list[Panel]:
    """Of the heaviest keys."""
    steps: list[Uses] = [{} for _ in window.edges[1:]]
    for _, at, uses in rollups.uses([fleet.id], window.edges[0], window.edges[-1], window.source_s):
        rollups.absorb_uses(steps[rollups.place_among(window.edges, at)], uses)
    seconds = [
        0 if each.is_gap else each.counted_s
        for each in rollups.timeline(fleet.id, window.edges, window.source_s)
    ]

    def lines(amount: Callable[[Use], float]) -> Iterator[Line]:
        for row in rows[:KEYS_CHARTED]:
            values = [
                amount(uses.get(row.key.id) or Use()) / step_s if step_s else None
                for uses, step_s in zip(steps, seconds, strict=True)
            ]
            yield Line(
                f"{row.key.label or row.key.user} {row.key.id}",
                values,
                amount(row.use) / sum(seconds) if any(seconds) else None,
            )

    return [
        Panel("requests", "Requests", "requests a minute", [*lines(lambda use: 60 * use.requests)]),
        Panel(
            "tokens",
            "Tokens",
            "tokens a second",
            [*lines(lambda use: use.prompt_tokens + use.completion_tokens)],
        ),
    ]
