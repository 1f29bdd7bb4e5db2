"""The thread that steps the model for as long as there is work."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from serving.api.errors import ApiError
from serving.system.host import Host

logger = logging.getLogger(__name__)

# Memory can come free, or run short, with no request to tell of it.
IDLE_POLL_S = 0.5

Job = TypeVar("Job")
Item = TypeVar("Item")


class StepLoop(ABC, Generic[Job]):
    def __init__(self) -> None:
        self.arrivals: deque[Job] = deque()
        self.host = Host()
        # On this node, this one included.
        self.replicas = 1
        self._cores = self.host.cores()
        self._wakeup = threading.Event()
        self._closed = False

    @abstractmethod
    def describe(self) -> str:
        """How it runs the model, for an operator."""

    @abstractmethod
    def _step(self) -> bool:
        """False if there was nothing to do."""

    @property
    def threads(self) -> int:
        """Torch's threads spin while they wait, so more of them than cores slows every replica."""
        return max(1, self._cores // self.replicas)

    def submit(self, job: Job) -> None:
        self.arrivals.append(job)
        self.wake()

    def share_node(self, replicas: int) -> None:
        self.replicas = replicas
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def run(self) -> None:
        while True:
            self._wakeup.clear()
            if self._closed:
                return
            if not self.step():
                self._wakeup.wait(IDLE_POLL_S)

    def step(self) -> bool:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        # Looking for __torch_function__ on packed weights costs more than a small product does.
        with torch.inference_mode(), torch._C.DisableTorchFunctionSubclass():
            return self._step()


def nan_error() -> ApiError:
    return ApiError(500, "The model's output for this request is not a number.")


def run_isolating_failures(
    batch: Sequence[Item], run: Callable[[Sequence[Item]], None], fail: Callable[[Item, ApiError], None]
) -> None:
    """A batch that fails is halved until only those that fail alone are left."""
    try:
        run(batch)
        return
    except (torch.OutOfMemoryError, MemoryError):
        error = ApiError(503, "The replica's device has no memory for this request.", code="out_of_memory")
    except torch.AcceleratorError:
        # The device is of no more use to this process.
        raise
    except Exception:
        logger.exception("A step of %d failed", len(batch))
        error = ApiError(500, "The model failed on this request. The replica's log has the cause.")
    # Outside the handler, whose traceback holds the failed step's tensors.
    if len(batch) == 1:
        fail(batch[0], error)
    else:
        run_isolating_failures(batch[: len(batch) // 2], run, fail)
        run_isolating_failures(batch[len(batch) // 2 :], run, fail)
