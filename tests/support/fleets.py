"""What the control loop has made of a fleet."""

from serving.protocol import redis_keys, routing_table


def states(fleet):
    return sorted(replica.state for replica in fleet.replicas.live())


def published(redis, fleet):
    return routing_table.decode(redis.hget(redis_keys.ROUTING_TABLES, fleet.id))


def in_rotation(redis, fleet):
    return {target.replica_id for target in published(redis, fleet).targets}


def alerts(fleet):
    fleet.refresh_from_db()
    return " ".join(fleet.alerts.values())
