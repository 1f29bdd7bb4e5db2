"""One replica's life on its node: start, first real answer, ejections and returns, stop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NoReturn

import aiohttp
from redis import RedisError

from serving.node.health import probes
from serving.node.health.checker import FailureKind, HealthChecker, HealthFailure, first_of
from serving.node.health.subscriber import HealthSubscriber
from serving.node.runtimes.process import CannotLaunch, ReplicaProcess
from serving.node.runtimes.standbys import Standbys
from serving.node.settings import AgentSettings, HealthCheckTimes
from serving.node.state_file import SavedReplica
from serving.protocol import replica_flags
from serving.protocol.messages import PHASES, ColdStart, EjectionReport, ReplicaState, StartKind
from serving.protocol.replica_flags import MARK_S, SLOW_START_S, FlagOwnership, ReplicaFlag

logger = logging.getLogger(__name__)

LOADING = "Loading the model."
EJECTIONS_REPORTED = 5
# Long enough for every router to see the mark.
EVACUATION_S = 0.6
LONGEST_BACK_OFF_S = 300
# A probe can pass on a replica that is still slow or failing, so each return costs real requests.
BACK_OFFS = {FailureKind.DEAD: 1, FailureKind.HUNG: 2, FailureKind.FAILING: 2, FailureKind.SLOW: 10}


@dataclass(frozen=True)
class NodeContext:
    """What the replicas of one node share."""

    settings: AgentSettings
    session: aiohttp.ClientSession
    hearing: HealthSubscriber
    standbys: Standbys
    loading: asyncio.Semaphore
    # Those that have yet to load included.
    engines: Callable[[], int]
    survey: Callable[[], None]
    record: Callable[[], OSError | None]

    @property
    def patience(self) -> HealthCheckTimes:
        return self.settings.patience


class ReplicaManager:
    def __init__(self, kept: SavedReplica, host: NodeContext) -> None:
        self.kept = kept
        self.claim = FlagOwnership(host.settings.node, kept.order.fleet_id, kept.order.replica_id)
        self._host = host
        self._process = ReplicaProcess(kept, host.settings)
        self._prober = probes.Prober(host.session, kept, self._upstream_key)
        self._stop_ordered = asyncio.Event()
        self._engines_told = 0
        self._relapses = 0
        self._clock_offset_s = time.time() - time.monotonic()
        self._mark = ReplicaFlag.OUT

    @property
    def mark(self) -> ReplicaFlag | None:
        """What keeps requests off it, however late the control loop is."""
        if self.kept.report.state in (ReplicaState.STARTING, ReplicaState.READY):
            return None
        return self._mark if self.kept.report.state == ReplicaState.EJECTED else ReplicaFlag.EVACUATED

    def order_stop(self) -> None:
        self._stop_ordered.set()

    async def run(self) -> None:
        reason = self.kept.report.reason
        if self.kept.report.state in (ReplicaState.STARTING, ReplicaState.READY, ReplicaState.EJECTED):
            try:
                reason = await first_of(self._process.exited(), self._ordered(), self._serve())
            except Exception as error:
                logger.exception("Replica %s", self.kept.order.replica_id)
                reason = f"Its node failed: {error}"
            if reason and not self.kept.report.first_answer_at:
                self.kept.report.log = self._process.last_lines()
            # Recorded first, so that a keeper that takes over finishes the job.
            self._report(ReplicaState.DRAINING, reason)
        await self._process.stop()
        if self.kept.order.gpu_ids:
            # Or the report would show it gone, and its memory still taken.
            await asyncio.to_thread(self._host.survey)
        self._report(ReplicaState.STOPPED, reason)

    async def _ordered(self) -> str:
        await self._stop_ordered.wait()
        return ""

    async def _serve(self) -> str:
        host, patience = self._host, self._host.patience
        try:
            if self.kept.report.state == ReplicaState.STARTING:
                await self._start()
            while True:
                if self.kept.report.state == ReplicaState.EJECTED:
                    await self._await_real_answer(patience.silence_s)
                ready_at = time.monotonic()
                examination = HealthChecker(self.kept.order, self.claim, self._prober, host.hearing, patience)
                finding = await first_of(examination.run(), self._keep_sharing_node())
                self._relapses = self._relapses + 1 if time.monotonic() - ready_at < LONGEST_BACK_OFF_S else 1
                await self._eject(finding)
        except (probes.ProbeFailed, CannotLaunch) as failure:
            return str(failure)

    async def _start(self) -> None:
        host, kept = self._host, self.kept
        if not kept.order.is_launched:
            await self._await_real_answer(host.patience.silence_s)
            return
        if not host.settings.allows(kept.order):
            raise CannotLaunch("Its node does not allow commands, or a model's own code.")
        try:
            async with asyncio.timeout(kept.ordered_at + kept.order.timeout_s - time.time()):
                await self._launch()
        except TimeoutError:
            raise CannotLaunch(
                f"It gave no answer within the fleet's --start-timeout of {kept.order.timeout_s:g} s. "
                f"{kept.report.reason}".strip()
            ) from None

    async def _launch(self) -> None:
        host, order = self._host, self.kept.order
        if self.kept.process is None and order.standby and (standby := host.standbys.for_recipe(order)):
            if standby.loaded_at is None:
                self._report(ReplicaState.STARTING, LOADING)
            await self._process.launch(standby, host.engines(), host.record)
        waits_its_turn = self.kept.process is None and order.model and not order.gpus
        async with host.loading if waits_its_turn else nullcontext():
            if self.kept.process is None:
                await self._process.launch(None, host.engines(), host.record)
            await self._await_real_answer(math.inf)

    async def _eject(self, finding: HealthFailure) -> None:
        """Returns after its back-off, or as soon as the fleet has no other replica at work."""
        report, patience = self.kept.report, self._host.patience
        report.ejections = [
            *report.ejections[1 - EJECTIONS_REPORTED :],
            EjectionReport(at=time.time(), reason=finding.reason),
        ]
        self._mark = finding.mark
        self._report(ReplicaState.EJECTED, finding.reason)
        back_off_s = patience.back_off_s * BACK_OFFS[finding.ailment] * 2 ** min(self._relapses - 1, 10)
        return_at = time.monotonic() + min(back_off_s, LONGEST_BACK_OFF_S)
        await asyncio.sleep(EVACUATION_S)
        while time.monotonic() < return_at:
            with suppress(RedisError):
                redis = self._host.hearing.redis
                if (
                    await replica_flags.put_own(redis, self.claim, finding.mark, MARK_S, unless_last=True)
                    is None
                ):
                    return
            await asyncio.sleep(patience.probe_interval_s)

    async def _await_real_answer(self, limit_s: float) -> None:
        report = self.kept.report
        loading = self.kept.process is not None and report.state == ReplicaState.STARTING
        give_up_at = time.monotonic() + limit_s
        while True:
            try:
                await self._share_node()
                served = await self._prober.find_model()
                # A cold start ends with the first token.
                await self._prober.real_answer(served.model, 1 if loading else probes.PROBE_TOKENS)
                break
            except probes.ProbeFailed as failure:
                if loading and not (failure.silent or failure.busy):
                    # It has loaded, and waiting out the start timeout would mend nothing.
                    give_up_at = min(give_up_at, time.monotonic() + self._host.patience.silence_s)
                if time.monotonic() >= give_up_at:
                    raise
                self._report(report.state, self._progress(failure) if loading else str(failure))
            # The interval is the precision of a cold start's measurement.
            precision_s = min(max(0.01, (time.time() - self.kept.ordered_at) / 50), 0.5)
            await asyncio.sleep(precision_s if loading else self._host.patience.probe_interval_s)
        report.model, report.device = served.model, served.device or report.device
        if report.first_answer_at is None:
            report.first_answer_at = time.time()
            # A start during which the clock was stepped has not been measured.
            if abs(time.time() - time.monotonic() - self._clock_offset_s) < 1:
                report.cold_start = cold_start(self.kept, served.ends, report.first_answer_at)
        if report.state == ReplicaState.EJECTED:
            with suppress(RedisError):
                await replica_flags.put_own(
                    self._host.hearing.redis, self.claim, ReplicaFlag.RETURNING, SLOW_START_S
                )
        self._report(ReplicaState.READY, "")

    def _progress(self, failure: probes.ProbeFailed) -> str:
        if not (failure.silent or failure.busy):
            return str(failure)
        return "Waiting for it to answer on its port of 127.0.0.1." if self.kept.order.command else LOADING

    async def _keep_sharing_node(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._host.patience.probe_interval_s)
            await self._share_node()

    async def _share_node(self) -> None:
        if self.kept.order.model and (engines := self._host.engines()) != self._engines_told:
            with suppress(probes.ProbeFailed):
                # Its share of the memory has changed too.
                self.kept.report.engine = await self._prober.tell_of_neighbours(engines)
                self._engines_told = engines

    def _upstream_key(self) -> str:
        order = self.kept.order
        if order.key:
            return order.key
        rotation = self._host.hearing.rotation(order.fleet_id)
        # During an update, two replicas can have the same URL and different keys.
        own = (target.key for target in rotation.targets if target.replica_id == order.replica_id)
        return next(own, rotation.upstream_keys.get(order.url, ""))

    def _report(self, state: ReplicaState, reason: str) -> None:
        report = self.kept.report
        if (report.state, report.reason) != (state, reason):
            report.state, report.reason = state, reason
            self._host.record()


def cold_start(kept: SavedReplica, ends: Mapping[str, float], answered_at: float) -> ColdStart | None:
    """`ends` has the time at which each phase that the engine knows of ended."""
    if kept.launched_at is None:
        return None
    if kept.kind == StartKind.FORKED and "fork" in ends:
        ends = {**ends, "process": ends["fork"]}
    ends = {**ends, "placement": kept.launched_at, "warm-up": answered_at}
    phases: dict[str, float | None] = {}
    reached, known = min(kept.ordered_at, kept.launched_at), True
    for phase in PHASES:
        # What a standby did before the order took none of this start's time.
        end = min(max(reached, ends[phase]), answered_at) if phase in ends else None
        phases[phase] = round(end - reached, 3) if end is not None and known else None
        reached, known = end or reached, end is not None
    return ColdStart(seconds=max(0, answered_at - kept.ordered_at), kind=kept.kind, phases=phases)
