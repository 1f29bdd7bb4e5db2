"""The Celery tasks of sizing. Each imports its work lazily, so that the controller never loads it."""

from contextlib import suppress
from functools import partial

from celery import shared_task
from django.utils import timezone

from fleetops.fleets.controller.errors import FleetErrors
from fleetops.fleets.controller.locks import try_lock
from fleetops.fleets.models import Alert, Fleet
from fleetops.sizing.models import AdviceRun

_with_lock = partial(try_lock, "sizing", wait_s=1, silence_s=900)


# The name is in queued messages, and is sent by hosts that are not yet upgraded.
@shared_task(ignore_result=True, name="fleetops.sizing.tasks.distil")
def publish() -> None:
    _with_lock(_publish_all)


def _publish_all() -> None:
    from fleetops.sizing import cold_starts
    from fleetops.sizing.advice import runs
    from fleetops.sizing.outcomes.publisher import publish_outcomes, review_verdicts
    from fleetops.sizing.shapes.publisher import publish_shapes

    now, failures = timezone.now(), FleetErrors(Alert.CANNOT_PUBLISH)
    for fleet in Fleet.objects.live():
        with failures.isolating("publish its shapes", fleet):
            publish_shapes(fleet, now)
        with failures.isolating("publish its outcomes", fleet):
            publish_outcomes(fleet, now)
        with failures.isolating("publish its cold starts", fleet):
            cold_starts.publish_stored_starts(fleet, now)
        failures.update_alerts([fleet])
    review_verdicts(now)
    runs.delete_old(now)


@shared_task(ignore_result=True)
def poll() -> None:
    from fleetops.sizing.prometheus.polling import poll_all

    _with_lock(poll_all)


@shared_task(ignore_result=True)
def advise(run_id: int) -> None:
    from fleetops.sizing.advice import runs

    with suppress(AdviceRun.DoesNotExist):
        runs.execute(AdviceRun.objects.get(id=run_id, advice__isnull=True, fault=""))
