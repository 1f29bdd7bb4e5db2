"""Each imports its work when it first runs, so that the control loop's worker never loads it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from celery import shared_task
from django.utils import timezone

from fleetops.fleets.models import Fleet
from fleetops.fleets.turns import take_turn
from fleetops.sizing.models import Consultation

logger = logging.getLogger(__name__)


@shared_task(ignore_result=True)
def distil() -> None:
    _in_turn(_distil)


def _distil() -> None:
    from fleetops.sizing import cold_starts, consulting, outcomes, shapes

    now = timezone.now()
    for fleet in Fleet.objects.live():
        for publish in (shapes.publish_shapes, outcomes.publish_outcomes, cold_starts.publish_stored_starts):
            try:
                publish(fleet, now)
            except Exception:
                # One fleet's fault must not hold up the others' entries.
                logger.exception("%s: its shapes, outcomes or cold starts could not be published", fleet)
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
