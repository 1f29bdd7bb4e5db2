"""Keeps an error in the work on one fleet from stopping the rest, and raises it as that fleet's alert."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import redis
from django.db import InterfaceError, OperationalError

from fleetops.fleets.models import Alert, Fleet

logger = logging.getLogger(__name__)

# These end the pass: no fleet is at fault, and each further one would wait for the same timeout.
OUTAGES = (OperationalError, InterfaceError, redis.ConnectionError, redis.TimeoutError)


class FleetErrors:
    """The errors of one pass over the fleets."""

    def __init__(self, alert: Alert) -> None:
        self._alert = alert
        self._errors: dict[str, dict[str, Exception]] = {}

    def __contains__(self, fleet: Fleet) -> bool:
        return fleet.id in self._errors

    @contextmanager
    def isolating(self, task: str, *fleets: Fleet) -> Iterator[None]:
        """Catches an error, and notes it for the fleets. `task` completes "The site failed to ..."."""
        try:
            yield
        except OUTAGES:
            raise
        except Exception as error:
            if not fleets:
                logger.exception("The site failed to %s.", task)
            for fleet in fleets:
                self._errors.setdefault(fleet.id, {})[task] = error

    def update_alerts(self, fleets: Iterable[Fleet]) -> None:
        """Raises or clears each fleet's alert. An error that repeats is logged once."""
        for fleet in fleets:
            errors = self._errors.get(fleet.id, {})
            # An error's message can hold a secret, so only the log gets it.
            tasks = ", and to ".join(f"{task} ({type(error).__name__})" for task, error in errors.items())
            text = tasks and f"The site failed to {tasks}. The site's log has the cause."
            with self.isolating(f"store an alert of {fleet}"):
                if text != fleet.alerts.get(self._alert):
                    for task, error in errors.items():
                        logger.error("%s: the site failed to %s.", fleet, task, exc_info=error)
                fleet.alert(self._alert, text)
