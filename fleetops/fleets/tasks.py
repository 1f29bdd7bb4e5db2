from collections.abc import Callable

from celery import shared_task
from django.conf import settings

from fleetops.fleets import reconcile as reconciling
from fleetops.fleets import retention
from fleetops.fleets.samples import take_samples
from fleetops.fleets.turns import take_turn
from serving.connections import connect


@shared_task
def reconcile() -> None:
    _in_turn(lambda: reconciling.reconcile(connect(settings.REDIS_URL)))


@shared_task
def sample() -> None:
    _in_turn(lambda: take_samples(connect(settings.REDIS_URL)))


@shared_task
def expire() -> None:
    _in_turn(retention.expire)


def _in_turn(work: Callable[[], None]) -> None:
    take_turn("control", work, wait_s=3, silence_s=15)
