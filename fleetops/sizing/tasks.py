"""Each imports its work when it first runs, so that the control loop's worker never loads it."""

from collections.abc import Callable
from contextlib import suppress

from celery import shared_task
from django.utils import timezone

from fleetops.fleets.controller.errors import Failures
from fleetops.fleets.controller.locks import try_lock
from fleetops.fleets.models import Alert, Fleet
from fleetops.sizing.models import Consultation


@shared_task(ignore_result=True)
def distil() -> None:
    _run_with_lock(_distil)


def _distil() -> None:
    from fleetops.sizing import cold_starts
    from fleetops.sizing.advice import runs
    from fleetops.sizing.outcomes.publisher import publish_outcomes, review_verdicts
    from fleetops.sizing.shapes.publisher import publish_shapes

    now, failures = timezone.now(), Failures(Alert.CANNOT_PUBLISH)
    for fleet in Fleet.objects.live():
        with failures.isolating("publish its shapes", fleet):
            publish_shapes(fleet, now)
        with failures.isolating("publish its outcomes", fleet):
            publish_outcomes(fleet, now)
        with failures.isolating("publish its cold starts", fleet):
            cold_starts.publish_stored_starts(fleet, now)
        failures.update_alerts([fleet])
    review_verdicts(now)
    runs.forget_old(now)


@shared_task(ignore_result=True)
def poll() -> None:
    from fleetops.sizing.prometheus import poll_all

    _run_with_lock(poll_all)


@shared_task(ignore_result=True)
def advise(consultation_id: int) -> None:
    from fleetops.sizing.advice import runs

    with suppress(Consultation.DoesNotExist):
        runs.answer(Consultation.objects.get(id=consultation_id, advice__isnull=True, fault=""))


def _run_with_lock(work: Callable[[], None]) -> None:
    try_lock("sizing", work, wait_s=1, silence_s=900)
