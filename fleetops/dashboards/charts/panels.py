"""What a chart holds, whether it is then drawn, downloaded or published."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetops.record.figures import Source
from fleetops.thread.charts import Column


@dataclass(frozen=True)
class Line:
    name: str
    values: Column
    # Of the whole window at once: never a mean of the steps' percentiles.
    overall: float | None = None


@dataclass(frozen=True)
class Panel:
    key: str
    title: str
    unit: str
    lines: Sequence[Line]
    # The target, or the floor and the ceiling.
    bounds: Sequence[Line] = ()
    # The exact counts behind its rates, for the download.
    counts: Sequence[Line] = ()
    source: Source = "measured"

    @property
    def unit_after_title(self) -> str:
        """Empty where the figures or the title say it."""
        if self.unit.startswith(self.title.lower()):
            return self.unit.removeprefix(self.title.lower())
        return "" if self.unit == "s" else f", {self.unit}"

    @property
    def is_empty(self) -> bool:
        return all(value is None for line in self.lines for value in line.values)
