"""An update is on trial until one replica of the new kind has answered. If none can, it is undone."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from fleetops.fleets.backends.replica_spec import replica_spec_of
from fleetops.fleets.configuration import UNDOING, log_configuration, published
from fleetops.fleets.models import Alert, Fleet, Replica
from fleetops.record import log
from serving.protocol.messages import ReplicaState

# One may be bad luck.
FAILURES_NEEDED = 2
UNDONE = "The update was undone, since its replicas could not start. The fleet runs what it ran before."
UNDONE_SAID_FOR = timedelta(hours=12)


def check_rollout(fleet: Fleet, live: Sequence[Replica]) -> None:
    if timezone.now() - fleet.updated_at > UNDONE_SAID_FOR:
        fleet.alert(Alert.UPDATE_UNDONE, "")
    if not fleet.previous:
        return
    digest, judged = replica_spec_of(fleet).digest, fleet.configuration_id
    works = any(each.digest == digest and each.state == ReplicaState.READY for each in live)
    tried = fleet.replicas.filter(digest=digest, failed=True, ordered_at__gte=fleet.updated_at)
    failures = list(tried.order_by("stopped_at"))
    if not works and len(failures) < FAILURES_NEEDED:
        return
    with log.appending():
        fleet.refresh_from_db()
        if fleet.configuration_id != judged or not fleet.previous:
            return
        before, earlier, fleet.previous = published(fleet), fleet.previous, None
        if works:
            fleet.save()
            return
        vars(fleet).update(earlier, updated_at=timezone.now())
        # The cause can name a path or a host, so it stays off the record.
        fleet.alerts[Alert.UPDATE_UNDONE] = f"{UNDONE} {failures[-1].reason}"
        log_configuration(fleet, None, UNDONE, before, [UNDOING])
