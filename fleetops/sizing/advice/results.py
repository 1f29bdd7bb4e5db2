"""Advice as it is stored, shown, and printed by --json."""

from dataclasses import dataclass
from enum import StrEnum

from fleetops.sizing.advice.replica_loss import Loss
from fleetops.sizing.simulation.fleet_model import Size, System


class Plan(StrEnum):
    PRESENT = "present"
    FIXED = "fixed"
    HYBRID = "hybrid"
    FULL = "full"


@dataclass(frozen=True)
class Window:
    # RFC 3339; None where the traffic has no dates.
    since: str | None
    until: str | None
    seconds: float
    cycle_s: float
    time_zone: str
    # The time that is known, in cycles and as a share of the window.
    cycles: float
    coverage_percent: float
    requests: int
    # Where not every request was simulated: how many windows of each run were, and how long each is.
    windows: int
    window_s: int


@dataclass(frozen=True)
class Option:
    plan: Plan
    floor: int
    ceiling: int
    keeps_target: bool
    # Over the window, from each replica's order to its stop.
    replica_hours: float
    cost: float
    within_percent: float
    launches: int
    mean_replicas: float
    mean_latency_s: float
    losing_one: Loss

    @property
    def size(self) -> Size:
        return Size(self.floor, self.ceiling)


@dataclass(frozen=True)
class Curves:
    """Through the window. None is a gap."""

    times: list[str]
    requests_a_second: list[float | None]
    # The replicas that the work would fill.
    demand: list[float | None]
    replicas: dict[Plan, list[float | None]]
    late_percent: dict[Plan, list[float | None]]


@dataclass(frozen=True)
class Advice:
    fleet: str
    window: Window
    scale: float
    price: float
    max_replicas: int | None
    system: System
    options: list[Option]
    recommended: Plan
    # The least fixed size that keeps the target, whatever the limit. None if no fleet may be so large.
    needed: int | None
    # What later traffic is compared with.
    mean_work: float
    sources: list[str]
    assumptions: list[str]
    evidence: list[int]
    curves: Curves
    # What a decision names it by. Empty for advice on a file, which no site keeps.
    id: str = ""

    def option(self, plan: Plan) -> Option | None:
        return next((each for each in self.options if each.plan == plan), None)

    @property
    def choice(self) -> Option:
        return next(each for each in self.options if each.plan == self.recommended)
