"""The one process on a node that starts and signals replicas. Celery's workers come and go; it stays."""

import asyncio
import itertools
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from redis import RedisError

from serving.connections import connect_async
from serving.node import reports, roster
from serving.node.hearing import Hearing
from serving.node.roster import Kept
from serving.node.watch import Host, Patience, Watch
from serving.orders import Instruction, Report, StartOrder, State
from serving.router import marks

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1
# A stopped replica is remembered until a late copy of its start order can no longer arrive.
REMEMBER_STOPPED_S = 120


@dataclass(frozen=True)
class KeeperSettings:
    node: str
    redis_url: str
    socket: Path
    roster: Path
    log_folder: Path
    # -P keeps the working directory off the import path.
    engine_command: Sequence[str] = (sys.executable, "-P", "-m", "serving.engine")
    patience: Patience = field(default_factory=Patience)


async def keep(settings: KeeperSettings) -> None:
    """Run until cancelled. The replicas then go on running, for the next keeper to adopt."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        aiohttp.ClientSession(connector=connector) as session,
        connect_async(settings.redis_url) as redis,
        asyncio.TaskGroup() as tasks,
    ):
        await Keeper(settings, session, Hearing(redis), tasks).run()


class Keeper:
    def __init__(
        self,
        settings: KeeperSettings,
        session: aiohttp.ClientSession,
        hearing: Hearing,
        tasks: asyncio.TaskGroup,
    ):
        self._settings = settings
        self._hearing = hearing
        self._tasks = tasks
        self._watches: dict[str, Watch] = {}
        self._changed = asyncio.Event()
        self._host = Host(
            engine_command=settings.engine_command,
            log_folder=settings.log_folder,
            patience=settings.patience,
            session=session,
            hearing=hearing,
            # A few at a time, so that each sees the memory that those before it took.
            loading=asyncio.Semaphore(min(8, max(2, os.cpu_count() or 1))),
            engines=lambda: sum(kept.order.model is not None for kept in self._live()),
            record=self._record,
        )

    async def run(self) -> None:
        settings = self._settings
        adopted = roster.load(settings.roster)
        with suppress(RedisError):
            await self._hearing.learn_rotations(kept.order.fleet_id for kept in adopted)
        for kept in adopted:
            self._watch(kept)
        self._tasks.create_task(self._hearing.listen())
        server = await asyncio.start_unix_server(self._obey, settings.socket)
        async with server:
            while True:
                self._changed.clear()
                try:
                    await self._speak()
                except RedisError as error:
                    logger.warning("Cannot report to Redis: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        await self._changed.wait()

    async def _speak(self) -> None:
        redis = self._hearing.redis
        await marks.keep_out(redis, {name: watch.mark for name, watch in self._watches.items()})
        current = {replica_id: watch.kept.report for replica_id, watch in self._watches.items()}
        await reports.publish(redis, self._settings.node, current)
        await self._hearing.learn_rotations(kept.order.fleet_id for kept in self._live())

    async def _obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            instruction = Instruction.model_validate_json(await reader.readline())
            if instruction.start:
                # Its first probe may need the fleet's upstream key.
                with suppress(RedisError):
                    await self._hearing.learn_rotations([instruction.start.fleet_id])
                if instruction.start.replica_id not in self._watches:
                    self._start(instruction.start)
            if instruction.stop in self._watches:
                self._watches[instruction.stop].order_stop()
        finally:
            writer.close()

    def _start(self, order: StartOrder) -> None:
        taken = {kept.ordinal for kept in self._live() if kept.order.model}
        ordinal = next(number for number in itertools.count() if number not in taken)
        self._watch(Kept(order=order, report=Report(url=order.url), ordinal=ordinal))
        self._record()

    def _watch(self, kept: Kept) -> None:
        watch = self._watches[kept.order.replica_id] = Watch(kept, self._host)

        async def run_and_forget() -> None:
            await watch.run()
            await asyncio.sleep(REMEMBER_STOPPED_S)
            del self._watches[kept.order.replica_id]

        self._tasks.create_task(run_and_forget())

    def _live(self) -> list[Kept]:
        return [watch.kept for watch in self._watches.values() if watch.kept.report.state != State.STOPPED]

    def _record(self) -> None:
        roster.save(self._settings.roster, [watch.kept for watch in self._watches.values()])
        self._changed.set()
