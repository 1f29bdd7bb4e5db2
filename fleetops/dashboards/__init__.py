"""The dashboards and /metrics: raw metrics, for users who have the `metrics` scope."""
