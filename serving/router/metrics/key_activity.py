"""Reads live figures for the dashboards: what each API key is doing, and how long each queue just was."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from redis import Redis

from serving.protocol import redis_keys
from serving.protocol.redis_clients import shared_time
from serving.router.metrics import per_second

WINDOW_S = 10
# A queue is compared with its length at least this long ago.
SHORTEST_TREND_S = 2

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
    # Arrivals in the last WINDOW_S seconds, and how many of them the key's own limits refused.
    arrived: int = 0
    limited: int = 0


class EarlierQueue(NamedTuple):
    length: int
    age_s: int


def of_keys(redis: Redis, fleet_id: str) -> dict[str, KeyActivity]:
    """The keys that are using a fleet now, by id."""
    now, found = int(shared_time(redis)), defaultdict[str, KeyActivity](KeyActivity)
    recent = per_second.hashes(redis, redis_keys.KEY_ARRIVALS, range(now - WINDOW_S, now))
    for owner, counts in per_second.total(recent).items():
        if owner.startswith(f"{fleet_id} "):
            found[owner.split(" ")[1]] = KeyActivity(**{name: int(count) for name, count in counts.items()})
    for lane, count in redis.eval(QUEUED_BY_LANE, 0, fleet_id):
        found[lane.split(" ")[1]].queued += count
    for label, count in redis.hscan_iter(redis_keys.COUNTS, f"running {fleet_id} *", 1000):
        found[label.split(" ")[2]].in_flight = int(count)
    return {key_id: each for key_id, each in found.items() if each != KeyActivity()}


def earlier_queues(redis: Redis) -> dict[str, EarlierQueue]:
    """Each fleet's oldest known queue length within WINDOW_S."""
    now = int(shared_time(redis))
    newest_first = range(now - SHORTEST_TREND_S, now - WINDOW_S - 1, -1)
    return {
        fleet_id: EarlierQueue(int(length), now - second)
        for second, lengths in per_second.hashes(redis, redis_keys.QUEUE_LENGTHS, newest_first).items()
        for fleet_id, length in lengths.items()
    }
