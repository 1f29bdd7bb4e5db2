"""The alert for a fleet that misses its queue target and is not allowed more replicas."""

import logging

from redis import Redis

from fleetops.fleets.controller.scaling_messages import at_the_ceiling
from fleetops.fleets.models import Alert, Fleet
from serving.policy.scaling import ScalingConfig, ScalingMetrics, ScalingResult
from serving.protocol import redis_keys

logger = logging.getLogger(__name__)

# How long after a late request the fleet still counts as late.
RECENTLY_LATE_S = 10


def update_ceiling_alert(
    redis: Redis, fleet: Fleet, config: ScalingConfig, metrics: ScalingMetrics, result: ScalingResult
) -> None:
    """Raises, keeps or clears the alert. The autoscaler calls it at each step."""
    if metrics.late or metrics.waited_s > config.queue_target_s:
        redis.set(redis_keys.RECENTLY_LATE + fleet.id, 1, ex=RECENTLY_LATE_S)
    stuck = result.missing_target and 0 < config.ceiling <= min(result.count, metrics.ready)
    # The backlog of a cold start does not raise it. Once raised, it stays while requests are late.
    stuck &= result.needed > config.ceiling or Alert.CEILING in fleet.alerts
    # `missing_target` is a moving average, which stays high for minutes after an overload has ended.
    stuck = stuck and bool(redis.exists(redis_keys.RECENTLY_LATE + fleet.id))
    if stuck and Alert.CEILING not in fleet.alerts:
        logger.warning("%s: %s %s", fleet, at_the_ceiling(result, config), fleet.dashboard_url)
    fleet.alert(Alert.CEILING, at_the_ceiling(result, config) if stuck else "")
