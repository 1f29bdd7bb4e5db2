"""The inputs of a simulation: a model of the fleet, its size, and its initial state."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import numpy as np

from fleetops.sizing.performance.replica_model import ReplicaModel
from serving.policy.scaling import ScalerState, ScalingConfig


@dataclass(frozen=True)
class Size:
    floor: int
    ceiling: int

    @property
    def fixed(self) -> bool:
        return self.floor == self.ceiling

    def __str__(self) -> str:
        return f"fixed at {self.floor}" if self.fixed else f"{self.floor} to {self.ceiling}"


@dataclass(frozen=True)
class FleetModel:
    # Stored with advice and printed by `advise --json`, so the fields keep their names.
    pace: ReplicaModel
    slots: int
    # Each replica's start takes one of these times, at random.
    cold_starts_s: tuple[float, ...]
    queue_target_s: float
    # A request that exceeds either limit is refused. None means no limit.
    queue_limit: int | None = None
    max_wait_s: float | None = None

    @property
    def cold_start_s(self) -> float:
        return median(self.cold_starts_s)

    @property
    def limits(self) -> tuple[float, float]:
        return (math.inf if self.queue_limit is None else self.queue_limit, self.max_wait_s or math.inf)

    @cached_property
    def slowdowns(self) -> list[float]:
        """The slowdown at each concurrency, from 0 to `slots`."""
        return [1.0, *self.pace.slowdown_at(np.arange(1.0, self.slots + 1)).tolist()]

    def scaling_config(self, size: Size) -> ScalingConfig:
        return ScalingConfig(size.floor, size.ceiling, self.queue_target_s, self.slots, self.cold_start_s)


@dataclass(frozen=True)
class InitialState:
    at_s: float
    ready: int
    # When each replica that is starting will be ready.
    starting: tuple[float, ...] = ()
    in_flight: float = 0
    queued: float = 0
    waited_s: float = 0
    scaler_state: ScalerState = field(default_factory=ScalerState)
