"""Injects faults one at a time. Each is undone, and every replica is ready again, before the next."""

import asyncio
import signal
import time
from collections import Counter
from itertools import cycle

from benchmarks.report import progress
from benchmarks.router.contestants.site import Commands
from benchmarks.router.upstreams.replicas import Replica
from benchmarks.router.upstreams.wire import MODEL

FAULT_S = 5
# Time for a replica that is back to be given requests, which the next fault can then cut.
PAUSE_S = 2


class Injector:
    def __init__(self, replicas: list[Replica], commands: Commands) -> None:
        self.injected: Counter[str] = Counter()
        self._replicas = replicas
        self._commands = commands

    async def run_for(self, duration_s: float) -> None:
        faults = {"killed": self._kill, "hung": self._hang, "stopped": self._stop, "drained": self._drain}
        last_at = time.monotonic() + duration_s - FAULT_S
        # Each has a replica of its own, since a kill would release the requests that a hang had blocked.
        for (name, fault), replica in cycle(zip(faults.items(), self._replicas, strict=True)):
            await asyncio.sleep(PAUSE_S)
            if time.monotonic() > last_at:
                return
            progress(f"faults: a replica is {name}")
            self.injected[name] += 1
            await fault(replica)
            while time.monotonic() < last_at and not await self._all_are_ready():  # noqa: ASYNC110
                await asyncio.sleep(0.5)

    async def _kill(self, replica: Replica) -> None:
        replica.server.send(signal.SIGKILL)
        await asyncio.sleep(FAULT_S)
        replica.restart()
        await asyncio.to_thread(replica.set_condition)

    async def _hang(self, replica: Replica) -> None:
        await asyncio.to_thread(replica.set_condition, hung=True)
        await asyncio.sleep(FAULT_S)
        await asyncio.to_thread(replica.set_condition, hung=False)

    async def _stop(self, replica: Replica) -> None:
        replica.server.send(signal.SIGSTOP)
        await asyncio.sleep(FAULT_S)
        replica.server.send(signal.SIGCONT)

    async def _drain(self, _: Replica) -> None:
        """The site chooses which replica to drain."""
        await self._decide(len(self._replicas) - 1, "Drain a replica under load.")
        await asyncio.sleep(FAULT_S)
        await self._decide(len(self._replicas), "Bring the drained replica back.")

    async def _decide(self, size: int, why: str) -> None:
        await asyncio.to_thread(self._commands.run, "decide", MODEL, "--fixed", str(size), "--why", why)

    async def _all_are_ready(self) -> bool:
        return await asyncio.to_thread(self._commands.has_exactly_ready, len(self._replicas))
