"""Watching a ready replica until it must leave the rotation."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from redis import RedisError

from serving.node.health import probes
from serving.node.health.outliers import slowdown
from serving.node.health.passive import ReplicaHealth
from serving.node.health.subscriber import HealthSubscriber
from serving.node.settings import HealthCheckTimes
from serving.protocol import replica_flags
from serving.protocol.messages import StartCommand
from serving.protocol.replica_flags import MARK_S, FlagOwnership, ReplicaFlag

T = TypeVar("T")

LOOKS_A_PROBE_INTERVAL = 5


class FailureKind(Enum):
    DEAD = auto()
    HUNG = auto()
    FAILING = auto()
    SLOW = auto()


@dataclass(frozen=True)
class HealthFailure:
    ailment: FailureKind
    reason: str

    @property
    def mark(self) -> ReplicaFlag:
        """What a slow or failing replica has begun, it may yet finish."""
        return (
            ReplicaFlag.EVACUATED if self.ailment in (FailureKind.DEAD, FailureKind.HUNG) else ReplicaFlag.OUT
        )


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        # Until they have ended: on Python 3.11 a Redis call can swallow a cancellation.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=1)


class HealthChecker:
    def __init__(
        self,
        order: StartCommand,
        claim: FlagOwnership,
        prober: probes.Prober,
        hearing: HealthSubscriber,
        patience: HealthCheckTimes,
    ) -> None:
        self._order = order
        self._claim = claim
        self._prober = prober
        self._hearing = hearing
        self._interval_s = patience.probe_interval_s
        self._look_s = self._interval_s / LOOKS_A_PROBE_INTERVAL
        self._idle_s = patience.idle_s
        self._began_at = self._probed_at = time.monotonic()
        self._dossier = ReplicaHealth(self._began_at)

    async def run(self) -> HealthFailure:
        self._hearing.dossiers[self._order.replica_id] = self._dossier
        try:
            return await first_of(
                self._until_lifeless(), self._until_it_fails_a_probe(), self._until_outdone()
            )
        finally:
            del self._hearing.dossiers[self._order.replica_id]

    @property
    def _stall_s(self) -> float:
        return self._hearing.rotation(self._order.fleet_id).rules.stall_s

    async def _until_lifeless(self) -> HealthFailure:
        misses = 0
        while True:
            await asyncio.sleep(self._interval_s)
            asked_at = time.monotonic()
            try:
                await self._prober.sign_of_life()
                misses = 0
            except probes.ProbeFailed as failure:
                # A replica that is at work may have no time for a probe. Its silence is judged by its work.
                may_be_busy = self._dossier.in_hand(time.monotonic()) or not self._hearing.connected
                excused = self._dossier.progress_at > asked_at - self._interval_s or (
                    failure.busy and may_be_busy
                )
                misses = 0 if excused else misses + 1
                if misses == 2:
                    return HealthFailure(
                        FailureKind.DEAD if failure.silent else FailureKind.FAILING, str(failure)
                    )

    async def _until_it_fails_a_probe(self) -> HealthFailure:
        while True:
            await asyncio.sleep(self._look_s)
            dossier, now = self._dossier, time.monotonic()
            if dossier.streams_are_stuck(now, self._stall_s):
                return self._hung("Its streams")
            unproven_s = now - max(dossier.progress_at, self._probed_at)
            overdue = min(dossier.overdue_s(now), unproven_s) > self._stall_s / 2
            if overdue or dossier.doubted or (unproven_s > self._idle_s and not dossier.in_hand(now)):
                try:
                    if finding := await self._probe(even_if_full=overdue):
                        return finding
                finally:
                    with suppress(RedisError):
                        await replica_flags.lift(self._hearing.redis, self._claim, ReplicaFlag.PROBED)
                await asyncio.sleep(self._interval_s)

    async def _probe(self, *, even_if_full: bool) -> HealthFailure | None:
        held = await self._take_slot()
        if held is None or (held >= self._slots and not even_if_full):
            return None
        self._dossier.doubted, asked_at = False, time.monotonic()
        try:
            # The built-in engine keeps room for a probe.
            full = held >= self._slots and self._order.model is None
            return await first_of(self._ask(), self._until_hung(full=full))
        except probes.ProbeFailed as failure:
            now = time.monotonic()
            at_work = self._dossier.progress_at > asked_at - self._stall_s or self._dossier.in_hand(now)
            if failure.busy and at_work:
                return None
            return HealthFailure(FailureKind.DEAD if failure.silent else FailureKind.FAILING, str(failure))
        finally:
            self._probed_at = time.monotonic()

    @property
    def _slots(self) -> int:
        """A listed server's slots can change while it runs."""
        targets = self._hearing.rotation(self._order.fleet_id).targets
        return next(
            (each.slots for each in targets if each.replica_id == self._order.replica_id), self._order.slots
        )

    async def _take_slot(self) -> int | None:
        """The requests that it has beside the probe; None while that cannot be known."""
        try:
            return await replica_flags.put_own(self._hearing.redis, self._claim, ReplicaFlag.PROBED, MARK_S)
        except RedisError:
            return None

    async def _ask(self) -> HealthFailure | None:
        await self._prober.real_answer()
        return None

    async def _until_hung(self, *, full: bool) -> HealthFailure | None:
        """Beside a probe. None once the replica shows progress, since the probe then has nothing to add."""
        asked_at = time.monotonic()
        while True:
            await asyncio.sleep(self._look_s)
            now = time.monotonic()
            if now - asked_at > self._stall_s / 2:
                if self._dossier.overdue_s(now, full=full) > self._stall_s:
                    return self._hung("It")
                if self._dossier.progress_at > now - self._stall_s / 2:
                    return None

    def _hung(self, subject: str) -> HealthFailure:
        now = time.monotonic()
        count = self._dossier.in_hand(now)
        work = f"{count} request{'' if count == 1 else 's'}"
        return HealthFailure(
            FailureKind.HUNG,
            f"{subject} made no progress for {self._dossier.silence_s(now):.0f} s, with {work} in hand.",
        )

    async def _until_outdone(self) -> HealthFailure:
        order, judged_at = self._order, self._began_at
        while True:
            await asyncio.sleep(self._look_s)
            finding = None
            if failing := self._dossier.failing():
                reason = "It failed {} of its last {} requests, which other replicas then answered: {}."
                finding = HealthFailure(
                    FailureKind.FAILING, reason.format(*failing, self._dossier.last_failure)
                )
            elif self._dossier.progress_at > judged_at:
                judged_at = time.monotonic()
                own, peers = self._hearing.paces(order.fleet_id, order.replica_id)
                this_spell = [each for each in own if each.ended_at - each.pace.seconds > self._began_at]
                if factor := slowdown(this_spell, peers):
                    finding = HealthFailure(
                        FailureKind.SLOW, f"It was {factor:.1f} times slower than its peers on like work."
                    )
            if finding:
                with suppress(RedisError):
                    marked = replica_flags.put_own(
                        self._hearing.redis, self._claim, ReplicaFlag.OUT, MARK_S, unless_last=True
                    )
                    if await marked is not None:
                        return finding
