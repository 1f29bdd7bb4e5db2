"""Finds configuration changes that make earlier measurements of a fleet's replicas out of date."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fleetops.fleets.models import Fleet
from fleetops.record.format import SITE
from fleetops.record.models import Body, Entry, Kind

SPEED_FIELDS = frozenset({"model", "revision", "engine", "command", "device", "gpus", "kv_cache_bytes"})
CAPACITY_FIELDS = SPEED_FIELDS | {"slots"}


def changes_replicas(configuration: Mapping[str, Any], fields: frozenset[str] = CAPACITY_FIELDS) -> bool:
    """Whether a user changed one of `fields`. The site's own entries only record or restore what ran."""
    changed = fields.intersection(configuration.get("changed", ()))
    return bool(changed) and configuration["author"]["type"] != SITE


def last_replica_change(
    fleet: Fleet, before: datetime, fields: frozenset[str] = SPEED_FIELDS
) -> Entry | None:
    """Returns the latest configuration entry in which a user changed one of `fields`."""
    bodies = Body.objects.filter(fleet_id=fleet.id, kind=Kind.CONFIGURATION, entry__time__lt=before)
    entries = (each.entry for each in bodies.select_related("entry").order_by("-entry_id").iterator())
    return next((each for each in entries if changes_replicas(each.content, fields)), None)
