"""Reads the built-in engine's /metrics, which serving/engine/metrics.py writes."""

from serving.node.capacity.readers.base import EngineReader, EngineStats
from serving.node.capacity.readers.metrics_page import MetricsPage, series_named

SERIES = series_named("fleetops_engine", "[a-z_]+")


class BuiltInReader(EngineReader):
    async def read(self, now: float, idle: bool) -> EngineStats | None:
        page = MetricsPage(await self._prober.fetch("/metrics"), SERIES, self._prober.model)
        if "requests_running" not in page:
            return None
        return EngineStats(
            "built-in",
            running=page.total("requests_running"),
            waiting=page.total("requests_waiting"),
            kv_tokens=page.total("kv_cache_tokens") or None,
            kv_usage=page.share("kv_cache_usage_ratio"),
            preemptions=page.total("preemptions_total"),
            cache_queried_tokens=page.total("prefix_cache_queried_tokens_total"),
            cached_tokens=page.total("prefix_cache_hit_tokens_total"),
        )
