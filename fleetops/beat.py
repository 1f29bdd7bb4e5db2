"""Celery beat, which sends the periodic tasks. Any number may run: only the one with a Redis lease sends."""

import secrets
import time
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.beat import Scheduler
from django.conf import settings
from redis import RedisError

from fleetops.schedule import PERIODS_S, ROUTING
from serving.protocol import redis_keys
from serving.protocol.celery_config import celery_settings
from serving.protocol.redis_clients import connect

LEASE_S, TICK_S = 3, 0.25
# A lease with more time left than was ever granted dates from before the clock was stepped back.
LEASE = """
local holder = redis.call('GET', KEYS[1]) or ARGV[1]
if holder == ARGV[1] or redis.call('TTL', KEYS[1]) > tonumber(ARGV[2]) then
  return redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
end
"""


class Beat(Scheduler):
    """Uses the monotonic clock. Celery's own scheduler pauses for as long as the clock was stepped back."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._name = secrets.token_hex(8)
        self._due_at: dict[str, float] = {}

    def tick(self, *_: Any, **__: Any) -> float:
        now = time.monotonic()
        due = [name for name in self.app.conf.beat_schedule if now >= self._due_at.get(name, now)]
        with suppress(RedisError):
            if due and connect(settings.REDIS_URL).eval(LEASE, 1, redis_keys.BEAT_LEASE, self._name, LEASE_S):
                for name in due:
                    period_s = self.app.conf.beat_schedule[name]["schedule"]
                    self._due_at[name] = max(now, self._due_at.get(name, now)) + period_s
                    self.apply_entry(self.schedule[name])
                return max(0, min(self._due_at.values()) - time.monotonic())
        return TICK_S


# It sends tasks by name, and so loads neither them nor Django's apps.
app = Celery("fleetops", fixups=[], set_as_current=False)
app.conf.update(
    celery_settings(settings.REDIS_URL),
    **ROUTING,
    beat_scheduler="fleetops.beat:Beat",
    # They expire, so that an outage leaves no backlog.
    beat_schedule={
        task: {"task": task, "schedule": period_s, "options": {"expires": 2 * period_s}}
        for task, period_s in PERIODS_S.items()
    },
)
