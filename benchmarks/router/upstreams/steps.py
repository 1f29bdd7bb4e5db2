"""Schedules requests in steps, as vLLM does: first come first served, within a KV cache of blocks."""

import math
from collections import deque
from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    """A step takes alpha, plus beta for each token computed, plus gamma for each token in the cache."""

    alpha_ms: float = 20
    beta_ms: float = 0.02
    gamma_ms: float = 5e-5
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    kv_tokens: int = 1_000_000
    block_size: int = 16

    @property
    def blocks(self) -> int:
        return self.kv_tokens // self.block_size

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def step_s(self, computed: int, cached: int) -> float:
        return (self.alpha_ms + self.beta_ms * computed + self.gamma_ms * cached) / 1000


@dataclass(eq=False)
class Job:
    """One request. Its moments are on the monotonic clock, which a host's processes share."""

    # The first word of its prompt.
    name: str
    prompt_tokens: int
    output_tokens: int
    arrived_at: float
    scheduled_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    generated: int = 0
    # The tokens that it has in the KV cache.
    cached: int = 0
    preemptions: int = 0
    # Before it first ran, and after being preempted.
    waited_s: float = 0
    preempted_s: float = 0
    waiting_since: float | None = None

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.cached

    @property
    def is_complete(self) -> bool:
        return self.generated == self.output_tokens

    def stop_waiting(self, now: float) -> None:
        if self.waiting_since is not None:
            waited_s, self.waiting_since = max(0, now - self.waiting_since), None
            if self.scheduled_at is None:
                self.waited_s = waited_s
            else:
                self.preempted_s += waited_s


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.used_blocks = 0
        self.preemptions = 0
        self._due: list[Job] = []

    def add(self, job: Job) -> None:
        job.waiting_since = job.arrived_at
        self.waiting.append(job)

    def remove(self, job: Job, now: float) -> None:
        if job.ended_at is None:
            job.ended_at = now
            (self.running if job.waiting_since is None else self.waiting).remove(job)
            job.stop_waiting(now)
            self._resize(job, 0)

    def begin_step(self, now: float) -> float:
        """Chooses the step's tokens, and returns how long it takes."""
        budget = self.engine.max_num_batched_tokens
        preemptions = self.preemptions
        # Preemption removes jobs from the end of this list, which the loop has yet to reach.
        for job in self.running:
            tokens = min(job.uncomputed, budget)
            while job.waiting_since is None and not self._fits(job, job.cached + tokens):
                self._preempt(self.running.pop(), now)
            if job.waiting_since is None:
                self._resize(job, job.cached + tokens)
                budget -= tokens
        while self.preemptions == preemptions and budget and self._can_admit():
            self.running.append(job := self.waiting.popleft())
            job.stop_waiting(now)
            job.scheduled_at = job.scheduled_at or now
            self._resize(job, min(job.uncomputed, budget))
            budget -= job.cached
        self._due = [job for job in self.running if not job.uncomputed]
        computed = self.engine.max_num_batched_tokens - budget
        return self.engine.step_s(computed, sum(job.cached for job in self.running))

    def end_step(self, now: float) -> list[Job]:
        """Returns the jobs that have a new token."""
        due = [job for job in self._due if job.ended_at is None]
        for job in due:
            job.generated += 1
            job.first_token_at = job.first_token_at or now
            if job.is_complete:
                self.remove(job, now)
        return due

    def _can_admit(self) -> bool:
        """The whole prompt must fit, though it is computed in chunks. The answer need not."""
        if not self.waiting or len(self.running) >= self.engine.max_num_seqs:
            return False
        return self._fits(self.waiting[0], self.waiting[0].uncomputed)

    def _fits(self, job: Job, tokens: int) -> bool:
        return self.used_blocks + self._more_blocks(job, tokens) <= self.engine.blocks

    def _more_blocks(self, job: Job, tokens: int) -> int:
        return self.engine.blocks_for(tokens) - self.engine.blocks_for(job.cached)

    def _resize(self, job: Job, tokens: int) -> None:
        self.used_blocks += self._more_blocks(job, tokens)
        job.cached = tokens

    def _preempt(self, job: Job, now: float) -> None:
        self._resize(job, 0)
        job.preemptions += 1
        self.preemptions += 1
        job.waiting_since = now
        self.waiting.appendleft(job)
