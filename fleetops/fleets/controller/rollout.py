"""Confirms a rollout once one new replica has answered, and rolls it back if none can start."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from fleetops.fleets.configuration import ROLLBACK, log_configuration, published
from fleetops.fleets.models import Alert, Fleet, Replica
from fleetops.record import log
from serving.protocol.messages import ReplicaState

# One failed start may be bad luck.
FAILURES_NEEDED = 2
ROLLED_BACK_TEXT = (
    "The change was rolled back, because its replicas could not start. The fleet runs what it ran before."
)
ALERT_SHOWN_FOR = timedelta(hours=12)


def check_rollout(fleet: Fleet, live: Sequence[Replica]) -> None:
    if timezone.now() - fleet.rollout_began_at > ALERT_SHOWN_FOR:
        fleet.alert(Alert.UPDATE_UNDONE, "")
    if not fleet.rollback_to:
        return
    digest, configuration_id = fleet.replica_spec.digest, fleet.configuration_id
    works = any(each.digest == digest and each.state == ReplicaState.READY for each in live)
    tried = fleet.replicas.filter(digest=digest, failed=True, ordered_at__gte=fleet.rollout_began_at)
    failures = list(tried.order_by("stopped_at"))
    if not works and len(failures) < FAILURES_NEEDED:
        return
    with log.appending():
        fleet.refresh_from_db()
        if fleet.configuration_id != configuration_id or not fleet.rollback_to:
            return
        before, earlier, fleet.rollback_to = published(fleet), fleet.rollback_to, None
        if works:
            fleet.save()
            return
        fleet.assign(earlier | {"rollout_began_at": timezone.now()})
        # The cause can name a path or a host, so it stays off the record.
        fleet.alerts[Alert.UPDATE_UNDONE] = f"{ROLLED_BACK_TEXT} A new replica failed. {failures[-1].reason}"
        log_configuration(fleet, None, ROLLED_BACK_TEXT, before, [ROLLBACK])
