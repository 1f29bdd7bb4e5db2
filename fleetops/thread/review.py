"""How a fleet's sizing stands: its shapes, its track record, and whether the decision in force is stale.

All of it comes from entries that the reader may read, so it changes only with the head, and exports too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Max

from fleetops.record.models import Kind, Relation
from fleetops.record.reading import Reader, Shown
from fleetops.sizing.refits import is_refit
from fleetops.sizing.simulation.course import PROMISED
from fleetops.thread import cycles as charting
from fleetops.thread.cycles import Cycle, HeatMap
from fleetops.thread.standing import Standing

OUTCOMES_SHOWN, CONFIGURATIONS_READ = 8, 20
# Traffic has changed if the latest cycles all lie this far outside those on which the decision was made.
CHANGED, CYCLES_BEFORE, CYCLES_AFTER = 1.25, 7, 2
LEAST_COVERAGE = 80
# Less than this many replicas' worth is no reason to decide again.
LEAST_CHANGE = 0.25


@dataclass(frozen=True)
class Reason:
    text: str
    seq: int


@dataclass(frozen=True)
class Review:
    cycles: list[Cycle]
    latest: dict[str, Any] | None
    heat: HeatMap | None
    # Each decision's latest, newest first.
    outcomes: list[Shown]
    stale: list[Reason]

    @property
    def judged(self) -> int:
        return sum(each.body["verdict"] != "unclear" for each in self.outcomes)

    @property
    def right(self) -> int:
        return sum(each.body["verdict"] == "right" for each in self.outcomes)


def review_of(reader: Reader, standing: Standing) -> Review:
    own = reader.readable().filter(fleet_id=standing.fleet_id, redacted_by=None)
    shapes = own.filter(kind=Kind.SHAPE)
    cycles = charting.alike([reader.show(each) for each in shapes[: charting.ROWS]])
    checks = reader.links().filter(relation=Relation.CHECKS, source__fleet_id=standing.fleet_id)
    latest = checks.values_list("target").annotate(last=Max("source")).order_by("-target")[:OUTCOMES_SHOWN]
    outcomes = reader.entries(seqs := [seq for _, seq in latest])
    stale = []
    if (decision := standing.decision).body:
        changes = own.filter(kind=Kind.CONFIGURATION, entry__gt=decision.seq)[:CONFIGURATIONS_READ]
        refits = [each.seq for each in map(reader.show, changes) if is_refit(each.body)]
        stale = [Reason("the configuration has changed since", seq) for seq in refits[:1]]
        if any(each.began >= decision.time for each in cycles):
            # They may be older than any that the charts show.
            before = charting.alike(
                [*map(reader.show, shapes.filter(entry__lt=decision.seq)[:CYCLES_BEFORE])]
            )
            stale += _changes_in_traffic(decision.time, before, cycles)
        if not stale and standing.outcome and "traffic" in (standing.outcome.body.get("cause") or ""):
            stale.append(Reason("the traffic is not what it was made for", standing.outcome.seq))
    return Review(
        cycles,
        charting.latest_chart(cycles) if cycles else None,
        charting.heat_map(cycles) if len(cycles) > 1 else None,
        [outcomes[seq] for seq in seqs if outcomes[seq].body],
        stale,
    )


def _changes_in_traffic(
    decided_at: datetime, before: Sequence[Cycle], cycles: Sequence[Cycle]
) -> Iterator[Reason]:
    def is_telling(cycle: Cycle) -> bool:
        return cycle.kind == cycles[-1].kind and (cycle.figure("Time covered") or 0) >= LEAST_COVERAGE

    after = [each for each in cycles if each.began >= decided_at and is_telling(each)]
    before = [*filter(is_telling, before)] or [each for each in cycles if is_telling(each)][:1]
    if not (latest := after[-CYCLES_AFTER:]):
        return
    seq, least = latest[-1].entry.seq, LEAST_CHANGE if latest[-1].kind[0] == "replicas" else 0
    for name in ("peak", "mean"):
        then, now = ([getattr(each, name) for each in group] for group in (before, latest))
        if min(now) > max(max(then) * CHANGED, max(then) + least):
            growth = f"{now[-1] / max(then) - 1:.0%} above" if max(then) else "above"
            yield Reason(f"{name} demand is {growth} any that it was made on", seq)
            return
        if max(now) < min(min(then) / CHANGED, min(then) - least):
            yield Reason(f"{name} demand is {1 - now[-1] / min(then):.0%} below any that it was made on", seq)
            return
    shares = [each.figure("Requests within the target") for each in latest]
    if all(each is not None and each < 100 * PROMISED for each in shares):
        yield Reason(f"only {shares[-1]:g}% of the latest cycle's requests were within the target", seq)
