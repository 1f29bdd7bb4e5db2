"""The step loop of a causal model: schedule, run the model, sample, and deliver the tokens."""

from collections.abc import Sequence

from serving.engine.checkpoint import Checkpoint
from serving.engine.generate.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from serving.engine.generate.budget import MIN_BLOCKS, CacheBudget
from serving.engine.generate.generation import Generation, Span
from serving.engine.generate.models.paths import ExecutionPath, choose_path
from serving.engine.generate.sampling import sample
from serving.engine.generate.scheduler import Scheduler
from serving.engine.loop import StepLoop, nan_error, run_isolating_failures
from serving.engine.metrics import EngineMetrics
from serving.system.host import describe_bytes

# Parameters times tokens in one prefill chunk: about 200 ms on a CPU, and 50 ms on a GPU.
CHUNK_WORK = {"cpu": 2**34, "cuda": 2**43}
CHUNK_TOKENS = {"cpu": (16, 256), "cuda": (256, 1024)}


class Generator(StepLoop[Generation]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        slots: int,
        kv_cache_bytes: int | None = None,
        replicas: int = 1,
        path: ExecutionPath | None = None,
        granted_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.replicas = replicas
        self.path = path or choose_path(checkpoint)
        self._budget = CacheBudget(
            self.host,
            checkpoint.device,
            self.path.bytes_per_token,
            useful_blocks=slots * blocks_for(checkpoint.context_tokens) + MIN_BLOCKS,
            fixed_bytes=kv_cache_bytes,
            granted_bytes=granted_bytes,
        )
        self.forward, cache = self.path.open(self._budget.max_blocks)
        self.pool = BlockPool(self._budget.max_blocks, cache)
        kind = checkpoint.device.type
        low, high = CHUNK_TOKENS[kind]
        chunk_tokens = 2 ** (CHUNK_WORK[kind] // checkpoint.parameters).bit_length()
        self._scheduler = Scheduler(self.pool, max(low, min(high, chunk_tokens)))

    @property
    def cache_tokens(self) -> int:
        return self._budget.blocks(self.replicas) * BLOCK_TOKENS

    def describe(self) -> str:
        size = describe_bytes(self.cache_tokens * self.path.bytes_per_token)
        return f"{self.path.name}, a KV cache of {self.cache_tokens:,} tokens ({size})"

    def metrics(self) -> EngineMetrics:
        scheduler = self._scheduler
        arrived, waiting, running = (
            sum(not each.finished for each in generations.copy())
            for generations in (self.arrivals, scheduler.waiting, scheduler.running)
        )
        # An arrival joins the next step, unless others already wait for room.
        held_back = waiting + arrived if waiting and scheduler.is_full else 0
        return EngineMetrics(
            requests_running=arrived + waiting + running - held_back,
            requests_waiting=held_back,
            kv_cache_tokens=self.pool.limit * BLOCK_TOKENS,
            kv_cache_usage_ratio=min(1, self.pool.in_use / self.pool.limit),
            preemptions_total=scheduler.preemptions,
            prefix_cache_queried_tokens_total=scheduler.prompt_tokens,
            prefix_cache_hit_tokens_total=scheduler.cached_tokens,
        )

    def _step(self) -> bool:
        while self.arrivals:
            self._scheduler.waiting.append(self.arrivals.popleft())
        budget = self._budget.blocks(self.replicas)
        self.pool.set_limit(min(budget, self._budget.available_blocks(self.pool.resident)), budget)
        if spans := self._scheduler.next_step():
            run_isolating_failures(spans, self._run, lambda span, error: span.generation.fail(error))
        return bool(spans)

    def _run(self, spans: Sequence[Span]) -> None:
        logits = self.forward(spans)
        sampled = [span.generation for span in spans if span.needs_logits]
        tokens = sample(logits, sampled) if sampled else []
        self._scheduler.finish(spans)
        for generation, token in zip(sampled, tokens, strict=True):
            if token is None:
                generation.fail(nan_error())
            else:
                generation.accept(token)
