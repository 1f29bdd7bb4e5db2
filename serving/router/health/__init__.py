"""Watches the requests in flight, times them out, and reports on replicas' health."""
