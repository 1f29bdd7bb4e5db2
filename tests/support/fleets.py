"""What the control loop has made of a fleet."""

from serving.router import rotation


def states(fleet):
    return sorted(replica.state for replica in fleet.replicas.live())


def published(redis, fleet):
    return rotation.decode(redis.hget(rotation.ROTATIONS, fleet.id))


def in_rotation(redis, fleet):
    return {target.replica_id for target in published(redis, fleet).targets}


def alerts(fleet):
    fleet.refresh_from_db()
    return " ".join(fleet.alerts.values())
