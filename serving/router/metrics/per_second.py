"""Counts by the second, summed over all routers in Redis, for the autoscaler and the live dashboards.

Each kind of count has one hash for each second of Redis's clock. Unlike a reading in the outbox, these
counts are sent only once, and expire within a minute.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import msgspec
from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

# Amounts by name, under the id of a fleet or under "FLEET KEY".
Counts = Mapping[str, Mapping[str, float]]

# The autoscaler looks at most this far back.
MAX_AGE_S = 30
# A busy router reports a little late. A longer gap means that no router was counting.
LONGEST_GAP_S = 3

# ARGV, in JSON: the fleets' Counts, the keys' Counts, and the fleets whose queue lengths are to be noted.
ADD = redis_keys.with_names(f"""
local second = redis.call('TIME')[1]
for i, prefix in ipairs({{COUNTS_BY_SECOND, KEY_ARRIVALS}}) do
  for owner, amounts in pairs(cjson.decode(ARGV[i])) do
    for name, amount in pairs(amounts) do
      if amount ~= 0 then redis.call('HINCRBYFLOAT', prefix .. second, owner .. ' ' .. name, amount) end
    end
  end
end
for _, fleet in ipairs(cjson.decode(ARGV[3])) do
  redis.call('HSET', QUEUE_LENGTHS .. second, fleet, redis.call('HGET', COUNTS, 'queued ' .. fleet) or 0)
end
for _, prefix in ipairs({{COUNTS_BY_SECOND, KEY_ARRIVALS, QUEUE_LENGTHS}}) do
  redis.call('EXPIRE', prefix .. second, {2 * MAX_AGE_S})
end
""")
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


async def add(redis: AsyncRedis, by_fleet: Counts, by_key: Counts) -> None:
    """Adds one router's counts to the current second, and notes the queues that those keys used."""
    # Present even with no traffic, so that an idle second differs from one that nobody counted.
    by_fleet = {"routers": {"": 1}, **by_fleet}
    queues = {owner.partition(" ")[0] for owner in by_key}
    await redis.eval(ADD, 0, *map(msgspec.json.encode, (by_fleet, by_key, queues)))


def hashes(redis: Redis, prefix: str, seconds: Sequence[int]) -> dict[int, dict[str, str]]:
    """Fetches one kind's hashes, by Unix second. Seconds that have none are left out."""
    with redis.pipeline(transaction=False) as pipeline:
        for second in seconds:
            pipeline.hgetall(f"{prefix}{second}")
        found = cast(list[dict[str, str]], pipeline.execute())
    return {second: each for second, each in zip(seconds, found, strict=True) if each}


def total(by_second: Mapping[int, Mapping[str, str]]) -> dict[str, dict[str, float]]:
    """Sums the hashes of some seconds into Counts."""
    sums = defaultdict[str, dict[str, float]](dict)
    for amounts in by_second.values():
        for label, amount in amounts.items():
            owner, _, name = label.rpartition(" ")
            if name:
                sums[owner][name] = sums[owner].get(name, 0) + float(amount)
    return sums


def read(redis: Redis, after: int, before: int) -> tuple[int, int, dict[str, dict[str, float]]]:
    """Reads the fleets' counts strictly between two Unix seconds.

    Returns the last second that has counts, how many seconds the counts cover, and their sums by fleet.
    """
    found = hashes(redis, redis_keys.COUNTS_BY_SECOND, range(max(after + 1, before - MAX_AGE_S), before))
    covered_s = 0
    for second in found:
        covered_s += second - after if second - after <= LONGEST_GAP_S else 1
        after = second
    return after, covered_s, total(found)


def longest_wait_s(redis: Redis, fleet_id: str) -> float:
    """How long the oldest request in the fleet's queue has waited."""
    return float(redis.eval(LONGEST_WAIT, 0, fleet_id))
