"""One look at a replica's load, from which its capacity is learned."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Observation:
    at: float
    # What the routers have given it, and the requests that wait in its fleet's queue.
    in_flight: int
    tokens: int
    queued: int
    # Which of those run inside its engine, and which wait there.
    running: int
    waiting: int
    # Since the last observation.
    ended: int = 0
    preempted: bool = False
    kv_usage: float | None = None

    @property
    def kv_is_full(self) -> bool:
        """Whether requests wait because one more of the same size would not fit."""
        with_one_more = (self.kv_usage or 0) * (self.running + 1) / max(1, self.running)
        return self.preempted or (self.waiting > 0 and with_one_more > 0.9)
