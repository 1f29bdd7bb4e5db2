"""Which changes of configuration make a replica another thing than the one that was measured."""

from collections.abc import Mapping
from typing import Any

from fleetops.record.format import SITE

SPEED_FIELDS = frozenset({"model", "revision", "engine", "command", "device", "gpus", "kv_cache_bytes"})
CAPACITY_FIELDS = SPEED_FIELDS | {"slots"}


def is_refit(configuration: Mapping[str, Any], fields: frozenset[str] = CAPACITY_FIELDS) -> bool:
    """The site's own entries only name what was already running, or put it back."""
    changed = fields.intersection(configuration.get("changed", ()))
    return bool(changed) and configuration["author"]["type"] != SITE
