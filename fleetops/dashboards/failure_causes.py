"""The causes for which a request ends with no whole answer, as the routers' meter names them."""

from collections.abc import Iterable, Mapping, Sequence

from serving.router.metrics.meter import CLIENTS_OWN

CAUSES = (
    *CLIENTS_OWN,
    *("queue_full", "queue_timeout", "no_replicas", "no_healthy_replica"),
    *("replicas_busy", "replica_failed", "router_failed"),
)
# Of requests that were refused before a fleet was known for them.
UNROUTED_CAUSES = (
    *("invalid_api_key", "missing_scope", "model_not_found", "unknown_url", "bad_request"),
    *("hung_up", "queue_full", "keys_unavailable", "router_failed"),
)
WORDS = {"invalid_api_key": "invalid API key", "unknown_url": "unknown URL", "unknown": "outcome not stored"}


def causes_among(counts: Iterable[Mapping[str, int]], usual: Sequence[str] = CAUSES) -> list[str]:
    """The usual ones always, so that columns and series do not come and go; then any other that occurs."""
    return [*usual, *sorted({cause for each in counts for cause in each} - set(usual))]


def in_words(cause: str) -> str:
    return WORDS.get(cause) or cause.replace("_", " ")


def listed(counts: Mapping[str, int]) -> str:
    """The commonest first."""
    ordered = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    return ", ".join(f"{count:,} {in_words(cause)}" for cause, count in ordered)
