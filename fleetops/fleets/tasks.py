import time
from collections.abc import Callable

from celery import shared_task
from celery.signals import worker_shutdown
from django.conf import settings

from fleetops.fleets.controller import reconcile as reconciling
from fleetops.fleets.controller.locks import try_lock
from fleetops.fleets.metrics import retention
from fleetops.fleets.metrics.samples import take_samples
from fleetops.schedule import PERIODS_S, RECONCILE
from serving.protocol.redis_clients import connect


@shared_task
def reconcile() -> None:
    _in_turn(lambda: reconciling.reconcile(connect(settings.REDIS_URL)))


@shared_task
def sample() -> None:
    _between_steps(lambda: take_samples(connect(settings.REDIS_URL)))


@worker_shutdown.connect
def sample_before_stopping(**_: object) -> None:
    """Redis may be stopped next, and would take the routers' last readings with it."""
    _in_turn(lambda: take_samples(connect(settings.REDIS_URL)))


@shared_task
def expire() -> None:
    _between_steps(retention.expire)


def _between_steps(chore: Callable[[], None]) -> None:
    """Steps expire while they wait, so one slow chore after another would leave room for none."""
    began = time.monotonic()
    _in_turn(chore)
    if time.monotonic() - began > PERIODS_S[RECONCILE]:
        reconcile()


def _in_turn(work: Callable[[], None]) -> None:
    try_lock("control", work, wait_s=3, silence_s=15)
