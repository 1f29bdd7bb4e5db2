"""Each imports its work when it first runs, so that the control loop's worker never loads it."""

from collections.abc import Callable
from contextlib import suppress

from celery import shared_task
from django.utils import timezone

from fleetops.fleets.failures import Failures
from fleetops.fleets.models import Alert, Fleet
from fleetops.fleets.turns import take_turn
from fleetops.sizing.models import Consultation


@shared_task(ignore_result=True)
def distil() -> None:
    _in_turn(_distil)


def _distil() -> None:
    from fleetops.sizing import cold_starts, consulting, outcomes, shapes

    now, failures = timezone.now(), Failures(Alert.CANNOT_PUBLISH)
    for fleet in Fleet.objects.live():
        with failures.isolating("publish its shapes", fleet):
            shapes.publish_shapes(fleet, now)
        with failures.isolating("publish its outcomes", fleet):
            outcomes.publish_outcomes(fleet, now)
        with failures.isolating("publish its cold starts", fleet):
            cold_starts.publish_stored_starts(fleet, now)
        failures.update_alerts([fleet])
    outcomes.review_verdicts(now)
    consulting.forget_old(now)


@shared_task(ignore_result=True)
def poll() -> None:
    from fleetops.sizing.prometheus import poll_all

    _in_turn(poll_all)


@shared_task(ignore_result=True)
def advise(consultation_id: int) -> None:
    from fleetops.sizing import consulting

    with suppress(Consultation.DoesNotExist):
        consulting.answer(Consultation.objects.get(id=consultation_id, advice__isnull=True, fault=""))


def _in_turn(work: Callable[[], None]) -> None:
    take_turn("sizing", work, wait_s=1, silence_s=900)
