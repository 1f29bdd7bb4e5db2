"""What a simulated fleet did, in equal bins of time."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fleetops.sizing.traffic.trace import Floats
from serving.policy.scaling import ERROR_BUDGET

# The share of requests that must wait less than the queue-time target.
TARGET_SHARE = 1 - ERROR_BUDGET


class Column(IntEnum):
    """The sums kept for each bin. A queue model reports the first nine, and the controller the rest."""

    ARRIVED, ADMITTED, LATE, ANSWERED, SERVICE_S, SQUARES, BUSY_SLOT_S, QUEUE_S, REFUSED = range(9)
    SECONDS, READY_S, REPLICA_S, LAUNCHES = range(9, 13)


@dataclass
class SimulationResult:
    bin_s: int
    # A row for each bin, and a Column for each sum.
    sums: Floats
    longest_wait_s: float = 0
    min_replicas: float = np.inf
    # If only sampled windows were simulated request by request: their number, and the requests in them.
    windows: int = 0
    simulated: float = 0

    @classmethod
    def empty(cls, bin_s: int, span_s: float) -> "SimulationResult":
        return cls(bin_s, np.zeros((int(-(-span_s // bin_s)), len(Column))))

    def __getitem__(self, column: Column) -> Floats:
        return self.sums[:, column]

    def total(self, column: Column) -> float:
        return float(self[column].sum())

    def ratio(self, column: Column, per: Column) -> float:
        return self.total(column) / (self.total(per) or 1)

    @property
    def within(self) -> float:
        """The share of requests that waited less than the target. A refused request counts as late."""
        return max(0, 1 - self.ratio(Column.LATE, Column.ARRIVED))

    @property
    def keeps_target(self) -> bool:
        return self.within >= TARGET_SHARE

    @property
    def replica_hours(self) -> float:
        """Counts each replica from its start command to its stop, so cold starts and drains are included."""
        return self.total(Column.REPLICA_S) / 3600

    @property
    def latency_s(self) -> float:
        return self.ratio(Column.QUEUE_S, Column.ADMITTED) + self.ratio(Column.SERVICE_S, Column.ANSWERED)
