"""The alert for a fleet that misses its queue-time target and may not grow."""

import logging

from redis import Redis

from fleetops.fleets.controller import scaling_messages
from fleetops.fleets.models import Alert, Fleet
from serving.policy.scaling import ScalingConfig, ScalingMetrics, ScalingResult
from serving.protocol import redis_keys

logger = logging.getLogger(__name__)

# How long after a late request the fleet still counts as late.
RECENTLY_LATE_S = 10


def update(
    redis: Redis, fleet: Fleet, promise: ScalingConfig, readings: ScalingMetrics, verdict: ScalingResult
) -> None:
    """Raises, keeps or ends it. Called at each step of the control loop."""
    if readings.late or readings.waited_s > promise.queue_target_s:
        redis.set(redis_keys.RECENTLY_LATE + fleet.id, 1, ex=RECENTLY_LATE_S)
    stuck = verdict.missing_target and 0 < promise.ceiling <= min(verdict.count, readings.ready)
    # Once it is said, it stays for as long as requests are late; a start's own backlog does not begin it.
    stuck &= verdict.needed > promise.ceiling or Alert.CEILING in fleet.alerts
    # The verdict goes by an average, which stays high for minutes after a flood has ended.
    stuck = stuck and bool(redis.exists(redis_keys.RECENTLY_LATE + fleet.id))
    if stuck and Alert.CEILING not in fleet.alerts:
        logger.warning(
            "%s: %s %s", fleet, scaling_messages.at_the_ceiling(verdict, promise), fleet.dashboard_url
        )
    fleet.alert(Alert.CEILING, scaling_messages.at_the_ceiling(verdict, promise) if stuck else "")
