"""The traffic: counted in each router, left in Redis every second, and taken from there to be stored."""

import random
import secrets
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Self

import msgspec
from msgspec import Struct
from redis.asyncio import Redis as AsyncRedis

from serving.router.metrics import key_activity, per_second
from serving.router.metrics.outbox import Outbox

BUCKET_BOUNDS_MS = [step * 10**power for power in range(7) for step in (1, 2, 3, 5, 7)]
BUCKETS = [str(bound) for bound in (*BUCKET_BOUNDS_MS, BUCKET_BOUNDS_MS[-1])]
# The tally of requests that reached no replica.
NO_REPLICA = ""
# The use of requests that had no valid key.
NO_KEY = ""
# The causes of errors that are no fault of the fleet.
CLIENTS_OWN = ("bad_request", "hung_up", "key_limit")
SERVICES_SAMPLED = 200


class Sums(Struct, omit_defaults=True):
    """Numbers, and counts by label, all of which add up."""

    def absorb(self, other: Self) -> Self:
        for name in self.__struct_fields__:
            if not (more := getattr(other, name)):
                continue
            if isinstance(own := getattr(self, name), dict):
                for label, count in more.items():
                    own[label] = own.get(label, 0) + count
            else:
                setattr(self, name, own + more)
        return self


class KeyUsage(Sums):
    """One key's, of one fleet."""

    requests: int = 0
    # Refused by its own limits, a throttle or a pause, and so not among its requests.
    limited: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    slot_s: float = 0
    answered: int = 0
    # Those of its requests that ended without a whole answer, by why.
    errors: dict[str, int] = {}

    @property
    def total(self) -> int:
        """Every request that has ended, however."""
        return self.requests + self.limited

    @property
    def unanswered(self) -> dict[str, int]:
        """By why. The causes of the oldest counts were not stored by key."""
        unknown = self.requests - self.answered - sum(self.errors.values())
        counts = self.errors | {"key_limit": self.limited, "unknown": unknown}
        return {cause: count for cause, count in counts.items() if count}


class RequestCounts(Sums):
    busy_slot_s: float = 0
    ready_slot_s: float = 0
    # Requests by the upper bound of their time, in milliseconds. Each time runs from the request's arrival.
    queue_times: dict[str, int] = {}
    first_tokens: dict[str, int] = {}
    latencies: dict[str, int] = {}
    # The sums of those, which buckets give only roughly.
    queue_s: float = 0
    first_token_s: float = 0
    latency_s: float = 0
    # Turned away by the fleet, and so in no histogram.
    refused: int = 0
    # Had a slot.
    admitted: int = 0
    # Waited longer than the target that was in force, or were turned away.
    late: int = 0
    # Requests that ended without a whole answer, by why.
    errors: dict[str, int] = {}
    # Attempts that the replica failed, whether or not another then answered.
    faults: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def requests(self) -> int:
        """Those that the fleet had to serve: not those refused as malformed, or by their key's limits."""
        return sum(self.queue_times.values()) + self.refused

    @property
    def answered(self) -> int:
        return sum(self.latencies.values())

    @property
    def total(self) -> int:
        """Every request that has ended, however."""
        return self.answered + sum(self.errors.values())

    @property
    def failed(self) -> int:
        return sum(count for cause, count in self.errors.items() if cause not in CLIENTS_OWN)


class RequestSample(Struct, array_like=True, gc=False):
    """One answered request. Keeping those with the lowest lots is a fair sample, however they are merged."""

    lot: float
    arrived_at: int
    prompt_tokens: int
    completion_tokens: int
    # From its having a slot. None where the answer was not streamed.
    first_token_ms: int | None
    service_ms: int
    company: int


class FleetReading(Struct):
    replicas: dict[str, RequestCounts] = {}
    # By Unix second.
    arrivals: dict[int, int] = {}
    # Got their first slot. A Tally counts them only as they end.
    placed: int = 0
    services: list[RequestSample] = []
    keys: dict[str, KeyUsage] = {}


class MeterReading(Struct):
    since: float
    until: float
    fleets: dict[str, FleetReading] = {}
    # For anything, a list of models too.
    keys_used: set[str] = set()
    # By key, the requests that were refused before a fleet was known for them.
    unrouted: dict[str, KeyUsage] = {}
    # Together they identify it: see outbox.py.
    router_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    number: int = 1


def count(counts: dict[str, int], label: str) -> None:
    counts[label] = counts.get(label, 0) + 1


def count_time(histogram: dict[str, int], seconds: float) -> None:
    bucket = BUCKETS[bisect_left(BUCKET_BOUNDS_MS, seconds * 1000)]
    histogram[bucket] = histogram.get(bucket, 0) + 1


class Meter:
    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis
        self._since = time.time()
        self._fleets: defaultdict[str, FleetReading] = defaultdict(FleetReading)
        self.pulses: defaultdict[str, per_second.Pulse] = defaultdict(per_second.Pulse)
        self._highest_lots: dict[str, float] = {}
        self._unrouted: defaultdict[str, KeyUsage] = defaultdict(KeyUsage)
        # By fleet and key.
        self.key_arrivals: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._outbox = Outbox(redis)

    def tally(self, fleet_id: str, replica_id: str) -> RequestCounts:
        replicas = self._fleets[fleet_id].replicas
        if (tally := replicas.get(replica_id)) is None:
            tally = replicas[replica_id] = RequestCounts()
        return tally

    def use(self, fleet_id: str, key_id: str) -> KeyUsage:
        keys = self._fleets[fleet_id].keys
        if (use := keys.get(key_id)) is None:
            use = keys[key_id] = KeyUsage()
        return use

    def count_arrivals(self, fleet_id: str, second: int, amount: int) -> None:
        arrivals = self._fleets[fleet_id].arrivals
        arrivals[second] = arrivals.get(second, 0) + amount

    def count_refusal(self, fleet_id: str | None, key_id: str, cause: str) -> None:
        """Of a request that never asked for a slot, and so is no part of any fleet's demand."""
        use = self.use(fleet_id, key_id) if fleet_id else self._unrouted[key_id]
        use.requests += 1
        count(use.errors, cause)
        if fleet_id:
            count(self.tally(fleet_id, NO_REPLICA).errors, cause)

    def count_placed(self, fleet_id: str) -> None:
        self._fleets[fleet_id].placed += 1

    def draw_lot(self, fleet_id: str) -> float | None:
        """None if the request is not to be sampled."""
        lot = random.random()
        return lot if lot < self._highest_lots.get(fleet_id, 1) else None

    def sample(self, fleet_id: str, service: RequestSample) -> None:
        services = self._fleets[fleet_id].services
        services.append(service)
        if len(services) >= 2 * SERVICES_SAMPLED:
            services.sort(key=lambda each: each.lot)
            del services[SERVICES_SAMPLED:]
            self._highest_lots[fleet_id] = services[-1].lot

    async def flush(self, keys_used: Iterable[str] = ()) -> None:
        outbox, identity = self._outbox, (self._outbox.router_id, self._outbox.next_number)
        reading = MeterReading(
            self._since, time.time(), self._fleets, set(keys_used), self._unrouted, *identity
        )
        self._since, self._fleets, self._highest_lots = reading.until, defaultdict(FleetReading), {}
        arrivals, self.key_arrivals, self._unrouted = (
            self.key_arrivals,
            defaultdict(int),
            defaultdict(KeyUsage),
        )
        outbox.add(msgspec.json.encode(reading))
        pulses, self.pulses = self.pulses, defaultdict(per_second.Pulse)
        for fleet_id, counted in reading.fleets.items():
            pulses[fleet_id].arrived += sum(counted.arrivals.values())
            pulses[fleet_id].busy_slot_s = sum(tally.busy_slot_s for tally in counted.replicas.values())
        await per_second.leave(self._redis, pulses)
        await outbox.send()
        limited = {
            (fleet_id, key_id): use.limited
            for fleet_id, counted in reading.fleets.items()
            for key_id, use in counted.keys.items()
        }
        await key_activity.leave(
            self._redis, [(*owner, arrivals[owner], limited.get(owner, 0)) for owner in {*arrivals, *limited}]
        )


def percentile_ms(histogram: Mapping[str, int], percent: int) -> int | None:
    """The bound of the bucket that holds the percentile; None where there were no requests."""
    return percentiles_ms(histogram, [percent])[0]


def percentiles_ms(histogram: Mapping[str, int], percents: Iterable[int]) -> list[int | None]:
    bounds = sorted(histogram, key=int)
    seen = list(accumulate(map(histogram.__getitem__, bounds)))
    return [int(bounds[bisect_left(seen, seen[-1] * each / 100)]) if seen else None for each in percents]
