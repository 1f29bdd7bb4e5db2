"""Each second's traffic of each fleet, summed over the routers: what the autoscaler goes by."""

from collections import defaultdict
from collections.abc import Mapping
from typing import cast

from msgspec import Struct, structs
from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

KEPT_S = 30
# A busy router's pulse is a little late. After a longer gap, nobody was counting.
LONGEST_GAP_S = 3

ADD = f"""
local key = KEYS[1] .. redis.call('TIME')[1]
for i = 1, #ARGV, 2 do redis.call('HINCRBYFLOAT', key, ARGV[i], ARGV[i + 1]) end
redis.call('EXPIRE', key, {2 * KEPT_S})
"""
LONGEST_WAIT = redis_keys.with_names("""
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local oldest = now
for _, lane in ipairs(redis.call('ZRANGE', LANE_TURNS .. ARGV[1], 0, 255)) do
  local first = redis.call('ZRANGE', LANE .. lane, 0, 0, 'WITHSCORES')
  oldest = math.min(oldest, tonumber(first[2]) or now)
end
return tostring(now - oldest)
""")


class Pulse(Struct):
    """As in scaling.Readings."""

    arrived: float = 0
    admitted: float = 0
    late: float = 0
    answered: float = 0
    service_s: float = 0
    service_squares: float = 0
    busy_slot_s: float = 0


async def leave(redis: AsyncRedis, pulses: Mapping[str, Pulse]) -> None:
    """Also with no traffic, which shows that it was counted. It is never sent again."""
    amounts: list[str | float] = ["routers ", 1]
    for fleet_id, pulse in pulses.items():
        for name, amount in structs.asdict(pulse).items():
            amounts += [f"{fleet_id} {name}", amount] if amount else []
    await redis.eval(ADD, 1, redis_keys.COUNTS_BY_SECOND, *amounts)


def read(redis: Redis, after: int, before: int) -> tuple[int, int, defaultdict[str, Pulse]]:
    """Of the Unix seconds between: the last that was counted, how many were, and their sums by fleet."""
    seconds = range(max(after + 1, before - KEPT_S), before)
    with redis.pipeline(transaction=False) as pipeline:
        for second in seconds:
            pipeline.hgetall(f"{redis_keys.COUNTS_BY_SECOND}{second}")
        stored = cast(list[dict[str, str]], pipeline.execute())
    counted_s, sums = 0, defaultdict[str, Pulse](Pulse)
    for second, amounts in zip(seconds, stored, strict=True):
        if amounts:
            counted_s += second - after if second - after <= LONGEST_GAP_S else 1
            after = second
        for label, amount in amounts.items():
            fleet_id, _, name = label.partition(" ")
            if name:
                setattr(sums[fleet_id], name, getattr(sums[fleet_id], name) + float(amount))
    return after, counted_s, sums


def longest_wait_s(redis: Redis, fleet_id: str) -> float:
    return float(redis.eval(LONGEST_WAIT, 0, fleet_id))
