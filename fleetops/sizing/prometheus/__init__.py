"""An observed fleet's traffic, from the Prometheus that watches it."""

from fleetops.sizing.prometheus.polling import poll_all

__all__ = ["poll_all"]
