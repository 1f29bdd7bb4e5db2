"""Recognizes a retry that its client does not mark: the same body, from the same key, just after it failed.

Only requests that queue or fail are looked at, so a fleet that keeps up pays nothing for this.
"""

import time
from collections.abc import Collection

import msgspec
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys
from serving.router.admission.tickets import Claim
from serving.router.metrics.meter import Meter

# The errors of a fleet that is too busy.
RETRIED_ERRORS = ("gave_up", "queue_full", "queue_timeout", "replicas_busy")
CHECK_INTERVAL_S = 0.1
# By this age of a request, any other router has reported a failure from before its arrival.
CHECKED_AFTER_S = 0.2
# A retry comes within this time of the failure. It can seem a moment earlier, before a disconnect is seen.
RETRY_WITHIN_S, EARLY_S = 15, 0.2
COMMON_FOR_S = 60

# ARGV[1] lists events in order: a body's name, how long ago, and whether it failed or arrived then.
# Returns, for each arrival, whether it follows a failure. One failure explains one arrival.
MATCH = redis_keys.with_names(f"""
local time = redis.call('TIME')
local now, found = time[1] + time[2] / 1e6, {{}}
for _, event in ipairs(cjson.decode(ARGV[1])) do
  local name, at, failed = event[1], now - event[2], event[3]
  if failed then
    redis.call('ZADD', FAILED_BODIES, at, name)
  else
    local failed_at = tonumber(redis.call('ZSCORE', FAILED_BODIES, name))
    local is_retry = failed_at and at - {RETRY_WITHIN_S} < failed_at and failed_at < at + {EARLY_S}
    found[#found + 1] = is_retry and redis.call('ZREM', FAILED_BODIES, name) or 0
  end
end
redis.call('ZREMRANGEBYSCORE', FAILED_BODIES, '-inf', now - {2 * RETRY_WITHIN_S})
redis.call('EXPIRE', FAILED_BODIES, {2 * RETRY_WITHIN_S})
return found
""")


class RetryDetector:
    def __init__(self, redis: AsyncRedis, meter: Meter) -> None:
        self._redis, self._meter = redis, meter
        self._failed: dict[Claim, float] = {}
        # Bodies that were sent again while still open, as in a load test. Repeating one is no retry.
        self._common_until: dict[str, float] = {}

    def note_failure(self, claim: Claim) -> None:
        self._failed[claim] = time.monotonic()

    async def check(self, open_claims: Collection[Claim]) -> None:
        now = time.monotonic()
        waiting = (each for each in open_claims if each.fleet_wait_s is None)
        due = [each for each in (*waiting, *self._failed) if now - each.arrived_at > CHECKED_AFTER_S]
        failed = {each: self._failed.pop(each) for each in due if each in self._failed}
        unchecked = [each for each in due if not each.checked_for_retry]
        if not (failed or unchecked):
            return
        self._note_common(open_claims, unchecked, now)
        for claim in unchecked:
            claim.checked_for_retry = True
        events = [(each.arrived_at, False, each) for each in unchecked]
        events += [(at, True, each) for each, at in failed.items()]
        events = [event for event in events if _name_of(event[2]) not in self._common_until]
        # A request's own arrival comes before its failure, and that before its retry's arrival.
        events.sort(key=lambda event: (event[2].arrived_at, event[1]))
        encoded = msgspec.json.encode([(_name_of(claim), now - at, fails) for at, fails, claim in events])
        arrivals = (claim for _, fails, claim in events if not fails)
        for claim, is_retry in zip(arrivals, await self._redis.eval(MATCH, 0, encoded), strict=True):
            if is_retry and not claim.is_client_retry:
                claim.is_client_retry = True
                self._meter.count_as_retry(claim.fleet_id, claim.arrival_second)

    def _note_common(self, open_claims: Collection[Claim], unchecked: Collection[Claim], now: float) -> None:
        self._common_until = {name: until for name, until in self._common_until.items() if until > now}
        first_open: dict[int, Claim] = {}
        for claim in sorted(open_claims, key=lambda each: each.arrived_at):
            first_open.setdefault(claim.body_checksum, claim)
        for claim in unchecked:
            if first_open.get(claim.body_checksum, claim).arrived_at < claim.arrived_at:
                self._common_until[_name_of(claim)] = now + COMMON_FOR_S


def _name_of(claim: Claim) -> str:
    return f"{claim.fleet_id} {claim.caller.key_id} {claim.body_checksum}"
