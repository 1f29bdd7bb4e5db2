from celery import shared_task
from django.conf import settings

from fleetops.fleets import reconcile as reconciling
from fleetops.fleets import retention
from fleetops.fleets.samples import take_samples
from serving.connections import connect


@shared_task
def reconcile() -> None:
    reconciling.reconcile(connect(settings.REDIS_URL))


@shared_task
def sample() -> None:
    take_samples(connect(settings.REDIS_URL))


@shared_task
def expire() -> None:
    retention.expire()
