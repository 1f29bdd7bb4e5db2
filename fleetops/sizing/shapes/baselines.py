"""Computes a shape's baseline: the request rate shown as 100% when demand is known only in requests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain, islice
from statistics import median
from typing import Any

import numpy as np
from django.utils.crypto import salted_hmac

from fleetops.fleets.metrics.retention import CYCLES_KEPT
from fleetops.fleets.models import Fleet
from fleetops.record.figures import OWN_PEAK, TYPICAL_PEAK
from fleetops.record.models import Entry
from fleetops.sizing.cycles import Cycle, cycle_at, stated, step_s
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.activity import bin_arrivals
from fleetops.sizing.traffic.validation import MAX_RATE

# The typical peak is the median of up to 7 cycles' peaks. With fewer than 3, one outlier could set it.
BASELINE_CYCLES, MIN_CYCLES = 7, 3
# A cycle with less coverage may have had its peak in a gap.
MIN_COVERAGE = 0.5


@dataclass(frozen=True)
class Baseline:
    # Requests a second. Never published.
    rate: float
    # The entry's `baseline` field. None if the entry does not relate this cycle to others.
    published: dict[str, Any] | None

    @property
    def typical(self) -> bool:
        return bool(self.published and self.published["cycles"] >= MIN_CYCLES)

    @property
    def unit(self) -> str:
        return TYPICAL_PEAK if self.typical else OWN_PEAK


class Baselines:
    """Computes one fleet's baselines. It caches peaks, so discard it when the traffic changes."""

    def __init__(self, fleet: Fleet, known_until: datetime) -> None:
        self._fleet, self._known_until = fleet, known_until
        self._peaks: dict[Cycle, float | None] = {}
        # An index is a rate times this secret factor, so indexes can be compared but reveal no volume.
        secret = salted_hmac("fleetops.sizing.baselines", fleet.id, algorithm="sha256").hexdigest()
        self._factor, self._scale = 10 ** (12 * int(secret[:12], 16) / 16**12 - 6), secret[-8:]

    def of(self, calendar: Fleet, cycle: Cycle, peak_rate: float, *, withheld: bool) -> Baseline:
        """Uses the cycle and those before it, and also later ones if too few came before."""
        nearby = chain(
            [cycle], _neighbours(calendar, cycle, earlier=True), _neighbours(calendar, cycle, earlier=False)
        )
        usable = (
            (each, peak)
            for each in nearby
            if (each == cycle or each.ends <= self._known_until)
            and (peak := self._peak(calendar, each))
            and (each == cycle or not self._would_leak(each, withheld))
        )
        peaks = dict(islice(usable, BASELINE_CYCLES))
        if len(peaks) < MIN_CYCLES:
            peaks = {cycle: peak_rate}
        span = Cycle(min(each.begins for each in peaks), max(each.ends for each in peaks))
        index = float(f"{median(peaks.values()) * self._factor:.6g}")
        published = {"cycles": len(peaks), **stated(span), "index": index, "scale": self._scale}
        return Baseline(index / self._factor, published)

    def stated_in(self, body: Mapping[str, Any]) -> Baseline | None:
        published = body.get("baseline")
        if published and published["scale"] == self._scale:
            return Baseline(published["index"] / self._factor, published)
        return None

    def _peak(self, calendar: Fleet, cycle: Cycle) -> float | None:
        """Returns a cycle's peak rate from imported traffic alone, since that never expires."""
        if cycle not in self._peaks:
            self._peaks[cycle] = None
            if store.hours_between(self._fleet, cycle.begins, cycle.ends):
                trace = store.load(self._fleet, cycle.begins, cycle.ends)
                _, arrivals = bin_arrivals(trace, cycle.ends, step_s(calendar.cycle_s))
                if arrivals.weights.sum() >= MIN_COVERAGE * cycle.seconds:
                    peak = float(np.nanmax(arrivals.means))
                    self._peaks[cycle] = peak if peak <= MAX_RATE else None
        return self._peaks[cycle]

    def _would_leak(self, cycle: Cycle, withheld: bool) -> bool:
        """Whether using the cycle would reveal this one's volume, or leak a withheld shape."""
        shapes = self._fleet.shapes.filter(began_at__lt=cycle.ends, ended_at__gt=cycle.begins)
        entries = [each.entry for each in shapes.select_related("entry__body")]
        return any(
            volume_is_published(each.content) or not (each.body.public or withheld) for each in entries
        )


def states_volume(shape: Mapping[str, Any]) -> bool:
    """Whether the shape was published at the level `full`."""
    return any(each["unit"] == "requests" for each in shape.get("figures", ()))


def volume_is_published(shape: Mapping[str, Any]) -> bool:
    """Whether the shape, or one that it supersedes, states its volume."""
    earlier = Entry.objects.filter(seq__in=shape.get("supersedes", ())).select_related("body")
    return states_volume(shape) or any(states_volume(each.content) for each in earlier)


def _neighbours(calendar: Fleet, cycle: Cycle, *, earlier: bool) -> Iterator[Cycle]:
    for _ in range(CYCLES_KEPT):
        cycle = cycle_at(calendar, cycle.begins - timedelta(seconds=1) if earlier else cycle.ends)
        yield cycle
