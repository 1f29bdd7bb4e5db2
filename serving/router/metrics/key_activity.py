"""For the dashboards: each key's arrivals and queue, and each queue's recent length."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys
from serving.protocol.redis_clients import shared_time

WINDOW_S = 10
# A queue is compared with its length at least this long ago.
SHORTEST_TREND_S = 2

# ARGV has four values for each key: its fleet, its id, its arrivals, and those that its limits refused.
LEAVE = f"""
local second = redis.call('TIME')[1]
for i = 1, #ARGV, 4 do
  local fleet, owner = ARGV[i], ARGV[i] .. ' ' .. ARGV[i + 1]
  redis.call('HINCRBY', KEYS[1] .. second, owner .. ' arrived', ARGV[i + 2])
  redis.call('HINCRBY', KEYS[1] .. second, owner .. ' limited', ARGV[i + 3])
  redis.call('HSET', KEYS[2] .. second, fleet, redis.call('HGET', KEYS[3], 'queued ' .. fleet) or 0)
end
for i = 1, 2 do redis.call('EXPIRE', KEYS[i] .. second, {2 * WINDOW_S}) end
"""
QUEUED_BY_LANE = redis_keys.with_names("""
local found = {}
for _, lane in ipairs(redis.call('ZRANGE', LANE_TURNS .. ARGV[1], 0, -1)) do
  found[#found + 1] = {lane, redis.call('ZCARD', LANE .. lane)}
end
return found
""")


@dataclass
class KeyActivity:
    queued: int = 0
    in_flight: int = 0
    # In the last WINDOW_S seconds. The second are among the first.
    arrived: int = 0
    limited: int = 0


class EarlierQueue(NamedTuple):
    length: int
    age_s: int


async def leave(redis: AsyncRedis, counts: Sequence[tuple[str, str, int, int]]) -> None:
    """Each is a fleet, a key, its arrivals, and those that its limits refused. It is never sent again."""
    if counts:
        values = (value for each in counts for value in each)
        await redis.eval(
            LEAVE, 3, redis_keys.KEY_ARRIVALS, redis_keys.QUEUE_LENGTHS, redis_keys.COUNTS, *values
        )


def of_keys(redis: Redis, fleet_id: str) -> dict[str, KeyActivity]:
    found = defaultdict[str, KeyActivity](KeyActivity)
    for _, counts in _last_seconds(redis, redis_keys.KEY_ARRIVALS):
        for label, count in counts.items():
            its_fleet, key_id, name = label.split(" ")
            if its_fleet == fleet_id:
                setattr(found[key_id], name, getattr(found[key_id], name) + int(count))
    for lane, count in redis.eval(QUEUED_BY_LANE, 0, fleet_id):
        found[lane.split(" ")[1]].queued += count
    for label, count in redis.hscan_iter(redis_keys.COUNTS, f"running {fleet_id} *", 1000):
        found[label.split(" ")[2]].in_flight = int(count)
    return {key_id: each for key_id, each in found.items() if each != KeyActivity()}


def earlier_queues(redis: Redis) -> dict[str, EarlierQueue]:
    """By fleet, the oldest length that is known within WINDOW_S."""
    return {
        fleet_id: EarlierQueue(int(length), age_s)
        for age_s, lengths in _last_seconds(redis, redis_keys.QUEUE_LENGTHS)
        for fleet_id, length in lengths.items()
        if age_s >= SHORTEST_TREND_S
    }


def _last_seconds(redis: Redis, prefix: str) -> Iterable[tuple[int, Mapping[str, str]]]:
    """The hashes of the last whole seconds, each with its age, newest first."""
    now = int(shared_time(redis))
    with redis.pipeline(transaction=False) as pipeline:
        for age_s in range(1, WINDOW_S + 1):
            pipeline.hgetall(f"{prefix}{now - age_s}")
        return enumerate(cast(list[dict[str, str]], pipeline.execute()), 1)
