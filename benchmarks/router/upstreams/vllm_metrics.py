"""Reports a stand-in's scheduler under the names that vLLM uses."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from benchmarks.router.upstreams.steps import Job, Scheduler
from benchmarks.router.upstreams.wire import MODEL

LABELS = {"engine": "0", "model_name": MODEL}
FIRST_TOKEN_BOUNDS = (0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
REQUEST_BOUNDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._registry = CollectorRegistry()
        engine = scheduler.engine
        self._gauge("num_requests_running").set_function(lambda: len(scheduler.running))
        self._gauge("num_requests_waiting").set_function(lambda: len(scheduler.waiting))
        by_reason = Gauge(
            "vllm:num_requests_waiting_by_reason", "", [*LABELS, "reason"], registry=self._registry
        )
        by_reason.labels(**LABELS, reason="capacity").set_function(lambda: len(scheduler.waiting))
        by_reason.labels(**LABELS, reason="deferred")
        self._gauge("kv_cache_usage_perc").set_function(lambda: scheduler.used_blocks / engine.blocks)
        # vLLM keeps one block back, and counts it in the cache's size.
        cache = {
            "block_size": engine.block_size,
            "enable_prefix_caching": False,
            "engine": 0,
            "kv_cache_size_tokens": (engine.blocks + 1) * engine.block_size,
            "num_gpu_blocks": engine.blocks + 1,
        }
        Gauge("vllm:cache_config_info", "", cache, registry=self._registry).labels(**cache).set(1)

        self._scheduler, self._counted_preemptions = scheduler, 0
        self._preemptions = self._counter("num_preemptions")
        self._prompt_tokens = self._counter("prompt_tokens")
        self._generation_tokens = self._counter("generation_tokens")
        self._counter("prefix_cache_queries")
        self._counter("prefix_cache_hits")
        successes = Counter("vllm:request_success", "", [*LABELS, "finished_reason"], registry=self._registry)
        self._successes = successes.labels(**LABELS, finished_reason="length")
        self._first_token = self._histogram("time_to_first_token_seconds", FIRST_TOKEN_BOUNDS)
        self._queue_time = self._histogram("request_queue_time_seconds", REQUEST_BOUNDS)
        self._latency = self._histogram("e2e_request_latency_seconds", REQUEST_BOUNDS)

    def count_step(self, with_new_token: list[Job], now: float) -> None:
        """As in vLLM, a request's queue time is counted when it completes, and never if it is aborted."""
        self._preemptions.inc(self._scheduler.preemptions - self._counted_preemptions)
        self._counted_preemptions = self._scheduler.preemptions
        self._generation_tokens.inc(len(with_new_token))
        for job in with_new_token:
            if job.generated == 1:
                self._prompt_tokens.inc(job.prompt_tokens)
                self._first_token.observe(now - job.arrived_at)
            if job.is_complete:
                self._successes.inc()
                self._queue_time.observe(job.waited_s)
                self._latency.observe(now - job.arrived_at)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _gauge(self, name: str) -> Gauge:
        return Gauge(f"vllm:{name}", "", LABELS, registry=self._registry).labels(**LABELS)

    def _counter(self, name: str) -> Counter:
        return Counter(f"vllm:{name}", "", LABELS, registry=self._registry).labels(**LABELS)

    def _histogram(self, name: str, bounds: tuple[float, ...]) -> Histogram:
        return Histogram(f"vllm:{name}", "", LABELS, buckets=bounds, registry=self._registry).labels(**LABELS)
