"""Chooses which waiting texts share the next forward pass."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from serving.api.errors import ApiError

# A step considers this many requests, and this many texts of each, so that a backlog does not slow it.
MAX_CANDIDATES = 256


class Text(list[int]):
    """Token ids. For a pair of texts, `types` has the token type ids, which tell the two apart."""

    types: list[int]


@dataclass(eq=False)
class Job:
    """One request's texts."""

    texts: list[list[int]]
    deliver: Callable[[ApiError | None], None]
    results: dict[int, Any] = field(default_factory=dict)
    # Set by the last result, by an error, or from the server's thread when the client disconnects.
    finished: bool = False

    def __post_init__(self) -> None:
        # The positions of the texts that no batch has taken yet, shortest first.
        self.pending = dict.fromkeys(sorted(range(len(self.texts)), key=lambda at: len(self.texts[at])))

    def end(self, error: ApiError | None = None) -> None:
        if not self.finished:
            self.finished = True
            self.deliver(error)


class Item(NamedTuple):
    job: Job
    position: int

    @property
    def tokens(self) -> list[int]:
        return self.job.texts[self.position]

    def accept(self, result: Any) -> None:
        self.job.results[self.position] = result
        if len(self.job.results) == len(self.job.texts):
            self.job.end()


class Batcher:
    """Requests supply a batch's first text in round-robin order, and texts of similar length join it."""

    def __init__(self, max_tokens: int, pass_cost_tokens: int) -> None:
        self.jobs: deque[Job] = deque()
        self._max_tokens = max_tokens
        # The fixed cost of a forward pass, in tokens.
        self._pass_cost_tokens = pass_cost_tokens

    def next_batch(self) -> list[Item]:
        self.jobs = deque(job for job in self.jobs if job.pending and not job.finished)
        if not self.jobs:
            return []
        leader, *others = (
            Item(job, position)
            for job in islice(self.jobs, MAX_CANDIDATES)
            for position in islice(job.pending, MAX_CANDIDATES)
        )
        self.jobs.rotate(-1)
        batch = [leader]
        unpadded = width = len(leader.tokens)
        for item in sorted(others, key=lambda item: abs(len(item.tokens) - len(leader.tokens))):
            wider = max(width, len(item.tokens))
            padded = wider * (len(batch) + 1)
            # More padding than this, and a second pass would be cheaper.
            if padded <= self._max_tokens and padded - unpadded - len(item.tokens) <= self._pass_cost_tokens:
                batch.append(item)
                unpadded, width = unpadded + len(item.tokens), wider
        for job, position in batch:
            del job.pending[position]
        return batch
