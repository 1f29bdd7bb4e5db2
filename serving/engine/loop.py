"""The thread that steps the model for as long as there is work."""

import threading

import torch

from serving.api.errors import ApiError
from serving.engine.runner import Runner
from serving.engine.scheduler import Generation, Scheduler


class StepLoop:
    def __init__(self, runner: Runner, slots: int) -> None:
        self._runner = runner
        self._scheduler = Scheduler(slots)
        self._woken = threading.Event()
        self._closed = False
        self._cores = self._threads = torch.get_num_threads()

    def submit(self, generation: Generation) -> None:
        self._scheduler.waiting.append(generation)
        self._woken.set()

    def share_cores(self, replicas: int) -> None:
        """Torch's threads spin while they wait, so more of them than cores slows every replica."""
        self._threads = max(1, self._cores // replicas)

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def run(self) -> None:
        while True:
            self._woken.clear()
            if self._closed:
                return
            if not self._step():
                self._woken.wait()

    def _step(self) -> bool:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        spans = self._scheduler.next_step()
        try:
            for generation, token in self._runner.step(spans):
                generation.accept(token, self._runner.end_tokens)
        except torch.OutOfMemoryError:
            for span in spans:
                span.generation.fail(ApiError(500, "The replica's device ran out of memory."))
        return bool(spans)
