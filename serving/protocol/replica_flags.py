"""Short-lived notes on replicas, which the ledger heeds at its next grant. Each lapses unless renewed.

A replica's health marks belong to the one node that watches it. Redis ignores any other node's changes.
"""

import json
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys
from serving.protocol.redis_clients import shared_time

# So that no mark outlives its keeper for long.
MARK_S = 10
SLOW_START_S = 10


class ReplicaFlag(StrEnum):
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


class FlagOwnership(NamedTuple):
    """A node's claim to a replica's marks, which each change checks against the fleet's rotation."""

    node: str
    fleet_id: str
    replica_id: str


PRELUDE = """
local time = redis.call('TIME')
local now, rotations = time[1] + time[2] / 1e6, {}
local function rotation_of(fleet)
  rotations[fleet] = rotations[fleet] or cjson.decode(redis.call('HGET', KEYS[2], fleet) or '{"targets": []}')
  return rotations[fleet]
end
local function owns(node, fleet, replica)
  return ((rotation_of(fleet).probed_by or {})[replica] or node) == node
end
"""
PUT = """
local node, fleet, replica, mark, seconds, unless_last = unpack(ARGV)
if not owns(node, fleet, replica) then return false end
local function marked(name, id)
  return (tonumber(redis.call('ZSCORE', KEYS[1], name .. ' ' .. id)) or 0) > now
end
local others = 0
for _, target in ipairs(rotation_of(fleet).targets) do
  local id = target.replica_id
  if id ~= replica and not (marked('out', id) or marked('evacuated', id) or marked('unreachable', id)) then
    others = others + 1
  end
end
if unless_last == '1' and others == 0 then return false end
redis.call('ZADD', KEYS[1], now + seconds, mark .. ' ' .. replica)
return tonumber(redis.call('HGET', KEYS[3], 'held ' .. replica)) or 0
"""
LIFT = """
local node, fleet, replica, mark, channel = unpack(ARGV)
if owns(node, fleet, replica) and redis.call('ZREM', KEYS[1], mark .. ' ' .. replica) == 1 then
  redis.call('PUBLISH', channel, '')
end
"""
KEEP_OUT = """
for _, claimed in ipairs(cjson.decode(ARGV[1])) do
  local node, fleet, replica, wanted = unpack(claimed)
  if owns(node, fleet, replica) then
    for _, mark in ipairs({'out', 'evacuated'}) do
      if mark == wanted then
        redis.call('ZADD', KEYS[1], now + ARGV[2], mark .. ' ' .. replica)
      else
        redis.call('ZREM', KEYS[1], mark .. ' ' .. replica)
      end
    end
  end
end
"""


def put(redis: Redis, mark: ReplicaFlag, replica_id: str, seconds: float) -> None:
    """For the control loop, which assigns the owners and so needs no claim."""
    redis.zadd(redis_keys.REPLICA_FLAGS, {f"{mark} {replica_id}": shared_time(redis) + seconds})


async def put_own(
    redis: AsyncRedis, claim: FlagOwnership, mark: ReplicaFlag, seconds: float, *, unless_last: bool = False
) -> int | None:
    """Returns the replica's requests in flight.

    Returns None and marks nothing if another node owns it, or with `unless_last` if it is its fleet's last.
    """
    held: int | None = await _run(redis, PUT, *claim, mark, seconds, int(unless_last))
    return held


def hold_only(redis: Redis, replica_ids: Collection[str]) -> None:
    held = {f"{ReplicaFlag.HELD} {replica_id}" for replica_id in replica_ids}
    if (
        lifted := {
            mark for mark, _ in redis.zscan_iter(redis_keys.REPLICA_FLAGS, f"{ReplicaFlag.HELD} *", 1000)
        }
        - held
    ):
        redis.zrem(redis_keys.REPLICA_FLAGS, *lifted)
    for replica_id in replica_ids:
        put(redis, ReplicaFlag.HELD, replica_id, MARK_S)


async def lift(redis: AsyncRedis, claim: FlagOwnership, mark: ReplicaFlag) -> None:
    await _run(redis, LIFT, *claim, mark, redis_keys.ROUTER_WAKEUP)


async def keep_out(redis: AsyncRedis, marks: Mapping[FlagOwnership, ReplicaFlag | None]) -> None:
    """Renews the mark of each replica that has one, and lets the others back in."""
    await _run(redis, KEEP_OUT, json.dumps([[*claim, mark or ""] for claim, mark in marks.items()]), MARK_S)


def _run(redis: AsyncRedis, script: str, *arguments: str | float) -> Any:
    return redis.eval(
        PRELUDE + script,
        3,
        redis_keys.REPLICA_FLAGS,
        redis_keys.ROUTING_TABLES,
        redis_keys.COUNTS,
        *arguments,
    )
