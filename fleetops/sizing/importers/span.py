"""Tracks the time range of all the files, to refuse a stray time before it costs memory."""

from datetime import UTC, datetime

import numpy as np

from fleetops import durations
from fleetops.errors import Refusal
from fleetops.sizing.importers.rows import Rows
from fleetops.sizing.traffic.trace import Floats

MAX_DAYS = 400
MAX_STEPS = 1_500_000


class TimeSpan:
    def __init__(self) -> None:
        self.first, self.last = (np.inf, ""), (-np.inf, "")
        self.dated: dict[bool, str] = {}
        # The middle of the largest batch so far, and its size.
        self.bulk = 0, 0.0

    def add(self, rows: Rows, column: str, times: Floats, dated: bool) -> None:
        self.dated.setdefault(dated, rows.file)
        if len(self.dated) > 1:
            raise Refusal(
                f"{self.dated[True]} has dates and {self.dated[False]} has none. Give them one at a time."
            )
        low, high = (
            (float(times[row]), f"{rows.where(row)}: {rows.column(column)[row].strip()[:40]!r}")
            for row in (int(times.argmin()), int(times.argmax()))
        )
        self.first, self.last = min(self.first, low), max(self.last, high)
        if len(times) > self.bulk[0]:
            self.bulk = len(times), float(np.quantile(times, 0.5, method="higher"))
        if self.last[0] - self.first[0] > MAX_DAYS * 86400:
            _, where = max(self.first, self.last, key=lambda end: abs(end[0] - self.bulk[1]))
            remedy = "Remove the row, or export a shorter range" + ("." if dated else ", or set --time-unit.")
            raise Refusal(f"{where} extends the traffic over the limit of {MAX_DAYS} days. {remedy}")


def coarse_enough_s(span_s: float, step_s: float = 1) -> float:
    return next(step for step in (step_s, 10, 60) if step >= step_s and span_s / step <= MAX_STEPS)


def moment(at: float, dated: bool) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC" if dated else durations.describe(at)
