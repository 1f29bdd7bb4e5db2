"""The controller's Celery tasks. They share one lock, so they never overlap."""

import time
from collections.abc import Callable

from celery import shared_task
from celery.signals import worker_shutdown
from django.conf import settings

from fleetops.fleets.controller import reconcile as controller
from fleetops.fleets.controller.locks import try_lock
from fleetops.fleets.metrics import retention
from fleetops.fleets.metrics.samples import take_samples
from fleetops.schedule import PERIODS_S, RECONCILE
from serving.protocol.redis_clients import connect


@shared_task
def reconcile() -> None:
    _locked(lambda: controller.reconcile(connect(settings.REDIS_URL)))


@shared_task
def sample() -> None:
    _between_steps(lambda: take_samples(connect(settings.REDIS_URL)))


@worker_shutdown.connect
def sample_before_stopping(**_: object) -> None:
    """Stores the routers' last readings, which would be lost if Redis is stopped next."""
    _locked(lambda: take_samples(connect(settings.REDIS_URL)))


@shared_task
def expire() -> None:
    _between_steps(retention.expire)


def _between_steps(work: Callable[[], None]) -> None:
    """Runs a step after slow work. Waiting steps expire, so slow tasks in a row would starve them."""
    began = time.monotonic()
    _locked(work)
    if time.monotonic() - began > PERIODS_S[RECONCILE]:
        reconcile()


def _locked(work: Callable[[], None]) -> None:
    try_lock("control", work, wait_s=3, silence_s=15)
