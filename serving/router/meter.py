"""The traffic: counted in each router, left in Redis every second, and taken from there to be stored."""

import random
import secrets
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Self

import msgspec
from msgspec import Struct
from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.router import pulse

READINGS = "fleetops:readings"
BUCKET_BOUNDS_MS = [step * 10**power for power in range(7) for step in (1, 2, 3, 5, 7)]
BUCKETS = [str(bound) for bound in (*BUCKET_BOUNDS_MS, BUCKET_BOUNDS_MS[-1])]
# The tally of requests that reached no replica.
NO_REPLICA = ""
# The causes of errors that are no fault of the fleet.
CLIENTS_OWN = ("bad_request", "hung_up", "key_limit")
SERVICES_SAMPLED = 200
# An hour's worth, in a router that cannot reach Redis; more in Redis, which holds every router's.
UNSENT_KEPT, UNTAKEN_KEPT = 3600, 20_000

# A reading whose receipt was lost is sent again, and must count once.
LEAVE = f"""
if redis.call('SET', KEYS[1] .. ':' .. ARGV[1], 1, 'NX', 'EX', 60) then
  redis.call('RPUSH', KEYS[1], ARGV[2])
  redis.call('LTRIM', KEYS[1], -{UNTAKEN_KEPT}, -1)
end
"""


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


class Use(Sums):
    """One key's, of one fleet."""

    requests: int = 0
    # Refused by its own limits, a throttle or a pause, and so not among its requests.
    limited: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    slot_s: float = 0


class Tally(Sums):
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
        """Those that have ended, less those that their key's limits refused."""
        return sum(self.queue_times.values()) + self.refused

    @property
    def failed(self) -> int:
        return sum(count for cause, count in self.errors.items() if cause not in CLIENTS_OWN)


class Service(Struct, array_like=True, gc=False):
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
    replicas: dict[str, Tally] = {}
    # By Unix second.
    arrivals: dict[int, int] = {}
    # Got their first slot. A Tally counts them only as they end.
    placed: int = 0
    services: list[Service] = []
    keys: dict[str, Use] = {}


class Reading(Struct):
    since: float
    until: float
    fleets: dict[str, FleetReading] = {}
    # For anything, a list of models too.
    keys_used: set[str] = set()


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
        self.pulses: defaultdict[str, pulse.Pulse] = defaultdict(pulse.Pulse)
        self._highest_lots: dict[str, float] = {}
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=UNSENT_KEPT)

    def tally(self, fleet_id: str, replica_id: str) -> Tally:
        replicas = self._fleets[fleet_id].replicas
        if (tally := replicas.get(replica_id)) is None:
            tally = replicas[replica_id] = Tally()
        return tally

    def use(self, fleet_id: str, key_id: str) -> Use:
        keys = self._fleets[fleet_id].keys
        if (use := keys.get(key_id)) is None:
            use = keys[key_id] = Use()
        return use

    def count_arrivals(self, fleet_id: str, second: int, amount: int) -> None:
        arrivals = self._fleets[fleet_id].arrivals
        arrivals[second] = arrivals.get(second, 0) + amount

    def count_placed(self, fleet_id: str) -> None:
        self._fleets[fleet_id].placed += 1

    def draw_lot(self, fleet_id: str) -> float | None:
        """None if the request is not to be sampled."""
        lot = random.random()
        return lot if lot < self._highest_lots.get(fleet_id, 1) else None

    def sample(self, fleet_id: str, service: Service) -> None:
        services = self._fleets[fleet_id].services
        services.append(service)
        if len(services) >= 2 * SERVICES_SAMPLED:
            services.sort(key=lambda each: each.lot)
            del services[SERVICES_SAMPLED:]
            self._highest_lots[fleet_id] = services[-1].lot

    async def flush(self, keys_used: Iterable[str] = ()) -> None:
        reading = Reading(self._since, time.time(), self._fleets, set(keys_used))
        self._since, self._fleets, self._highest_lots = reading.until, defaultdict(FleetReading), {}
        self._unsent.append((secrets.token_hex(8), msgspec.json.encode(reading)))
        pulses, self.pulses = self.pulses, defaultdict(pulse.Pulse)
        for fleet_id, counted in reading.fleets.items():
            pulses[fleet_id].arrived += sum(counted.arrivals.values())
            pulses[fleet_id].busy_slot_s = sum(tally.busy_slot_s for tally in counted.replicas.values())
        await pulse.leave(self._redis, pulses)
        while self._unsent:
            await self._redis.eval(LEAVE, 1, READINGS, *self._unsent[0])
            self._unsent.popleft()


def put_back(redis: Redis, readings: Sequence[Reading]) -> None:
    if readings:
        redis.lpush(READINGS, *map(msgspec.json.encode, reversed(readings)))


def take_readings(redis: Redis) -> list[Reading]:
    """What all routers have left since this was last called."""
    with redis.pipeline() as pipeline:
        pipeline.lrange(READINGS, 0, -1)
        pipeline.delete(READINGS)
        readings, _ = pipeline.execute()
    return [msgspec.json.decode(reading, type=Reading) for reading in readings]


def percentile_ms(histogram: Mapping[str, int], percent: int) -> int | None:
    """The bound of the bucket that holds the percentile; None where there were no requests."""
    return percentiles_ms(histogram, [percent])[0]


def percentiles_ms(histogram: Mapping[str, int], percents: Iterable[int]) -> list[int | None]:
    bounds = sorted(histogram, key=int)
    seen = list(accumulate(map(histogram.__getitem__, bounds)))
    return [int(bounds[bisect_left(seen, seen[-1] * each / 100)]) if seen else None for each in percents]
