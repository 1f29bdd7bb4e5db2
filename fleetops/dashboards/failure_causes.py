"""The reasons why a request can end without a complete answer, as the routers' meter names them."""

from collections.abc import Iterable, Mapping, Sequence

from serving.router.metrics.meter import CLIENT_ERRORS

CAUSES = (
    *CLIENT_ERRORS,
    *("queue_full", "queue_timeout", "gave_up", "no_replicas", "no_healthy_replica"),
    *("replicas_busy", "replica_failed", "router_failed"),
)
# For requests that were refused before their fleet was known.
UNROUTED_CAUSES = (
    *("invalid_api_key", "missing_scope", "model_not_found", "unknown_url", "bad_request"),
    *("hung_up", "queue_full", "keys_unavailable", "router_failed"),
)
LABELS = {
    "gave_up": "gave up waiting",
    "invalid_api_key": "invalid API key",
    "unknown_url": "unknown URL",
    "unknown": "outcome not stored",
}


def causes_among(counts: Iterable[Mapping[str, int]], usual: Sequence[str] = CAUSES) -> list[str]:
    """Returns all the usual causes, so that columns and series are stable, then any others that occur."""
    return [*usual, *sorted({cause for each in counts for cause in each} - set(usual))]


def label_of(cause: str) -> str:
    return LABELS.get(cause) or cause.replace("_", " ")


def describe(counts: Mapping[str, int]) -> str:
    """Lists counts by cause, most common first, as in "9 queue full, 2 hung up"."""
    ordered = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    return ", ".join(f"{count:,} {label_of(cause)}" for cause, count in ordered)
