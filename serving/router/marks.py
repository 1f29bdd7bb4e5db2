"""Short-lived notes on replicas, which the ledger heeds at its next grant. Each lapses unless renewed."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.router.rotation import COUNTS, ROTATIONS, WAKE

MARKS = "fleetops:marks"
# So that no mark outlives its keeper for long.
MARK_S = 10
SLOW_START_S = 10


class Mark(StrEnum):
    # No new requests.
    OUT = "out"
    # That, and its requests move to other replicas.
    EVACUATED = "evacuated"
    # The same, on an operator's word. The control loop puts and lifts it, and takes it out of rotation.
    HELD = "held"
    # A router could not connect, and the keeper has yet to look.
    UNREACHABLE = "unreachable"
    # A probe has one of its slots.
    PROBED = "probed"
    # Its slots open one by one.
    RETURNING = "returning"


PUT = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local mark, replica, seconds, fleet = unpack(ARGV)
local function marked(name, id)
  return (tonumber(redis.call('ZSCORE', KEYS[1], name .. ' ' .. id)) or 0) > now
end
local others = 0
for _, target in ipairs(cjson.decode(redis.call('HGET', KEYS[2], fleet) or '{"targets": []}').targets) do
  local id = target.replica_id
  if id ~= replica and not (marked('out', id) or marked('evacuated', id) or marked('unreachable', id)) then
    others = others + 1
  end
end
if fleet ~= '' and others == 0 then return false end
redis.call('ZADD', KEYS[1], now + seconds, mark .. ' ' .. replica)
return tonumber(redis.call('HGET', KEYS[3], 'held ' .. replica)) or 0
"""


def put(
    redis: Redis | AsyncRedis, mark: Mark, replica_id: str, seconds: float, unless_last_of: str = ""
) -> Any:
    """Gives the replica's requests in flight. Gives None, and marks nothing, if it is that fleet's last."""
    return redis.eval(PUT, 3, MARKS, ROTATIONS, COUNTS, mark, replica_id, seconds, unless_last_of)


def hold_only(redis: Redis, replica_ids: Collection[str]) -> None:
    held = {f"{Mark.HELD} {replica_id}" for replica_id in replica_ids}
    if lifted := {mark for mark, _ in redis.zscan_iter(MARKS, f"{Mark.HELD} *", 1000)} - held:
        redis.zrem(MARKS, *lifted)
    for replica_id in replica_ids:
        put(redis, Mark.HELD, replica_id, MARK_S)


async def lift(redis: AsyncRedis, replica_id: str, *marks: Mark) -> None:
    if await redis.zrem(MARKS, *(f"{mark} {replica_id}" for mark in marks)):
        await redis.publish(WAKE, "")


async def keep_out(redis: AsyncRedis, marks: Mapping[str, Mark | None]) -> None:
    """Renews the mark of each replica that has one, and lets the others back in."""
    seconds, _ = await redis.time()
    renewed = {f"{mark} {replica_id}": seconds + MARK_S for replica_id, mark in marks.items() if mark}
    possible = {f"{mark} {replica_id}" for replica_id in marks for mark in (Mark.OUT, Mark.EVACUATED)}
    async with redis.pipeline() as pipeline:
        if renewed:
            pipeline.zadd(MARKS, renewed)
        if lifted := possible - set(renewed):
            pipeline.zrem(MARKS, *lifted)
        await pipeline.execute()
