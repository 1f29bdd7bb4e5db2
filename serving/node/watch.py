"""One replica's life on its node: start, first real answer, health, stop."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from serving.node import probes
from serving.node.engine_process import EngineProcess
from serving.node.roster import Kept
from serving.orders import State

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patience:
    probe_interval_s: float = 1
    load_s: float = 1800
    # How long a replica may go unanswering, once loaded, before another is tried in its place.
    silence_s: float = 60
    stop_s: float = 10


@dataclass(frozen=True)
class Host:
    """What the replicas of one node share."""

    engine_command: Sequence[str]
    log_folder: Path
    patience: Patience
    session: aiohttp.ClientSession
    loading: asyncio.Semaphore
    running_engines: Callable[[], int]
    record: Callable[[], None]


class Watch:
    def __init__(self, kept: Kept, host: Host) -> None:
        self.kept = kept
        self._host = host
        self._process = EngineProcess(kept, host.log_folder)
        self._stop_ordered = asyncio.Event()
        self._engines_told = 0

    def order_stop(self) -> None:
        self._stop_ordered.set()

    async def run(self) -> None:
        reason = self.kept.report.reason
        if self.kept.report.state in (State.STARTING, State.READY, State.EJECTED):
            reason = await self._first_reason_to_stop()
            # Recorded first, so that a keeper that takes over finishes the job.
            self._report(State.DRAINING, reason)
        await self._process.stop(self._host.patience.stop_s)
        self._report(State.STOPPED, reason)

    async def _first_reason_to_stop(self) -> str:
        ends = [asyncio.create_task(end) for end in (self._process.exited(), self._ordered(), self._serve())]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return next(end for end in ends if end in done).result()
        except Exception as error:
            logger.exception("Replica %s", self.kept.order.replica_id)
            return f"Its node failed: {error}"
        finally:
            for end in ends:
                end.cancel()

    async def _ordered(self) -> str:
        await self._stop_ordered.wait()
        return ""

    async def _serve(self) -> str:
        try:
            if self.kept.report.state == State.STARTING:
                await self._start()
            while True:
                if self.kept.report.state == State.EJECTED:
                    await self._await_real_answer(self._host.patience.silence_s)
                self._report(State.EJECTED, await self._until_unhealthy())
        except probes.ProbeFailed as failure:
            return str(failure)

    async def _start(self) -> None:
        host, model = self._host, self.kept.order.model
        if model is None:
            await self._await_real_answer(host.patience.silence_s)
            return
        async with host.loading:
            if self.kept.process is None:
                self._process.launch(host.engine_command, model, host.record)
            await self._await_real_answer(host.patience.load_s)

    async def _await_real_answer(self, limit_s: float) -> None:
        report = self.kept.report
        loading = self.kept.process is not None and report.state == State.STARTING
        give_up_at = time.monotonic() + limit_s
        while True:
            try:
                await self._share_cores()
                served = await probes.real_answer(self._host.session, report.url, self.kept.order)
                break
            except probes.ProbeFailed as failure:
                if time.monotonic() >= give_up_at:
                    raise
                self._report(report.state, "Loading the model." if loading else str(failure))
            # The interval is the precision of a cold start's measurement.
            await asyncio.sleep(0.1 if loading else self._host.patience.probe_interval_s)
        report.model, report.device = served.model, served.device
        report.first_answer_at = report.first_answer_at or time.time()
        self._report(State.READY, "")

    async def _until_unhealthy(self) -> str:
        failed_before = False
        while True:
            await asyncio.sleep(self._host.patience.probe_interval_s)
            try:
                await probes.sign_of_life(self._host.session, self.kept.report.url)
                await self._share_cores()
                failed_before = False
            except probes.ProbeFailed as failure:
                if failed_before:
                    return str(failure)
                failed_before = True

    async def _share_cores(self) -> None:
        if self.kept.process and (engines := self._host.running_engines()) != self._engines_told:
            with suppress(aiohttp.ClientError, TimeoutError):
                url = f"{self.kept.report.url}/neighbours/{engines}"
                async with self._host.session.put(url, timeout=probes.ALIVE_TIMEOUT):
                    self._engines_told = engines

    def _report(self, state: State, reason: str) -> None:
        report = self.kept.report
        if (report.state, report.reason) != (state, reason):
            report.state, report.reason = state, reason
            self._host.record()
