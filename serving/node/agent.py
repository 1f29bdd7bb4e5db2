"""The one process on a node that starts and signals replicas. Celery's workers come and go; it stays."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from importlib.metadata import version

import aiohttp
from redis import RedisError

from serving.node import devices, logs, state_file
from serving.node.health.subscriber import HealthSubscriber
from serving.node.replica_manager import NodeContext, ReplicaManager
from serving.node.resource_usage import UsageSampler
from serving.node.runtimes.standbys import Standbys
from serving.node.settings import AgentSettings
from serving.node.state_file import SavedReplica
from serving.protocol import log_tails, node_reports, replica_flags
from serving.protocol.messages import NodeCommand, NodeReport, ReplicaReport, ReplicaState, StartCommand
from serving.protocol.redis_clients import connect_async
from serving.protocol.wakeups import nudge
from serving.system import host

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1
SURVEY_S, WEIGH_S, TIDY_S = 1, 4, 10
# The control loop repeats an order until the node reports it done, so an old one is worthless.
ORDER_LIFETIME_S = 30
# A stopped replica is remembered until a late copy of its start order can no longer arrive.
REMEMBER_STOPPED_S = 120
# Room for a step's start orders, each with the longest command.
MAX_INSTRUCTION_BYTES = 2**24


async def run_agent(settings: AgentSettings, redis_url: str) -> None:
    """Run until cancelled. The replicas then go on running, for the next keeper to adopt."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        aiohttp.ClientSession(connector=connector) as session,
        connect_async(redis_url) as redis,
        asyncio.TaskGroup() as tasks,
    ):
        await NodeAgent(settings, session, HealthSubscriber(redis), tasks).run()


class NodeAgent:
    def __init__(
        self,
        settings: AgentSettings,
        session: aiohttp.ClientSession,
        hearing: HealthSubscriber,
        tasks: asyncio.TaskGroup,
    ):
        self._settings = settings
        self._hearing = hearing
        self._tasks = tasks
        self._watches: dict[str, ReplicaManager] = {}
        self._watch_tasks: dict[str, asyncio.Task[None]] = {}
        # When each was ordered to stop, of those whose start order has yet to come.
        self._unborn: dict[str, float] = {}
        self._changed = asyncio.Event()
        self._logged: dict[str, ReplicaState] = {}
        self._standbys = Standbys(settings, tasks)
        # Redis's clock, less this host's.
        self._skew_s = 0.0
        self._machine = host.Host()
        self._report = NodeReport(
            at=0,
            identity=settings.identity,
            version=version("fleetops"),
            address=settings.address,
            cores=self._machine.cores(),
            allows_commands=settings.allow_commands or settings.seal_file is not None,
        )
        self._host = NodeContext(
            settings=settings,
            session=session,
            hearing=hearing,
            standbys=self._standbys,
            # A few at a time, so that each sees the memory that those before it took.
            loading=asyncio.Semaphore(min(8, max(2, os.cpu_count() or 1))),
            engines=lambda: sum(kept.order.model is not None for kept in self._live()),
            survey=self._survey,
            record=self._record,
        )

    async def run(self) -> None:
        adopted = state_file.load(self._settings.roster, self._settings.log_folder)
        with suppress(RedisError):
            await self._hearing.learn_rotations(kept.order.fleet_id for kept in adopted)
        for kept in adopted:
            self._watch(kept)
        self._record()
        await asyncio.to_thread(self._survey)
        for chore in (
            self._hearing.listen(),
            self._keep_surveying(),
            self._keep_weighing(),
            self._keep_logs_tidy(),
        ):
            self._tasks.create_task(chore)
        try:
            async with await asyncio.start_unix_server(
                self._obey, self._settings.socket, limit=MAX_INSTRUCTION_BYTES
            ):
                await self._keep_speaking()
        finally:
            self._standbys.dismiss_all()

    async def _keep_speaking(self) -> None:
        while True:
            is_news = self._changed.is_set() or not self._report.at
            self._changed.clear()
            self._standbys.keep_only(
                kept.order
                for kept in self._live()
                if kept.order.standby and kept.report.state == ReplicaState.STARTING
            )
            try:
                await self._speak(is_news)
            except RedisError as error:
                logger.warning("Cannot report to Redis: %s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._changed.wait()

    async def _speak(self, is_news: bool) -> None:
        redis, report = self._hearing.redis, self._report
        await replica_flags.keep_out(redis, {watch.claim: watch.mark for watch in self._watches.values()})
        seconds, microseconds = await redis.time()
        report.at = seconds + microseconds / 1e6
        self._skew_s = report.at - time.time()
        report.clock_ahead_s = -round(self._skew_s, 1)
        report.replicas = {replica_id: watch.kept.report for replica_id, watch in self._watches.items()}
        report.standbys_ordered = sorted(self._standbys.ordered)
        await node_reports.publish(redis, self._settings.node, report)
        if is_news:
            await nudge(redis)
        await self._hearing.learn_rotations(kept.order.fleet_id for kept in self._live())
        keys = [watch.kept.order.key for watch in self._watches.values()]
        await log_tails.answer(redis, self._settings.node, self._settings.log_folder, keys)

    async def _keep_surveying(self) -> None:
        while True:
            await asyncio.sleep(SURVEY_S)
            # Apart from the heartbeat, since a sick GPU can keep its driver from answering.
            await asyncio.to_thread(self._survey)

    def _survey(self) -> None:
        report = self._report
        report.memory_bytes, report.free_bytes = self._machine.memory()
        report.gpus, report.standbys = devices.find_gpus(), self._standbys.reports()

    async def _keep_weighing(self) -> None:
        loads = UsageSampler()
        while True:
            leaders = {kept.order.replica_id: kept.process.pid for kept in self._live() if kept.process}
            self._report.cpu_percent, self._report.loads = await asyncio.to_thread(loads.weigh, leaders)
            await asyncio.sleep(WEIGH_S)

    async def _keep_logs_tidy(self) -> None:
        while True:
            running = {*self._watches, *self._report.standbys}
            await asyncio.to_thread(logs.tidy, self._settings.log_folder, running)
            await asyncio.sleep(TIDY_S)

    async def _obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            told = NodeCommand.model_validate_json(await reader.readline())
            now = time.time() + self._skew_s
            if told.sent_at is not None and now - told.sent_at > ORDER_LIFETIME_S:
                return
            if told.start:
                await self._start(told.start)
            for replica_id in told.stop:
                self._stop(replica_id)
            if told.standbys is not None:
                self._standbys.ordered = {order.setup: order for order in told.standbys}
                self._changed.set()
            if told.leave and not self._report.leaving_since:
                self._report.leaving_since = now
                # `node` reads the roster to learn when the last replica has stopped.
                self._record()
        finally:
            writer.close()

    async def _start(self, orders: list[StartCommand]) -> None:
        # A listed server's first probe may need the fleet's upstream key.
        with suppress(RedisError):
            await self._hearing.learn_rotations(order.fleet_id for order in orders if order.url)
        watched = len(self._watches)
        for order in orders:
            # A listed server can come back from another node, and a late order only costs it a probe.
            is_cancelled = order.is_launched and order.replica_id in self._unborn
            if order.replica_id not in self._watches and not is_cancelled:
                ordered_at = time.time() if order.ordered_at is None else order.ordered_at - self._skew_s
                self._watch(
                    SavedReplica(order=order, report=ReplicaReport(url=order.url), ordered_at=ordered_at)
                )
        if len(self._watches) > watched:
            self._record()

    def _stop(self, replica_id: str) -> None:
        if watch := self._watches.get(replica_id):
            if watch.kept.order.url:
                # The server runs on, perhaps probed by another node, so there is nothing to stop or to mark.
                self._forget(replica_id).cancel()
            else:
                watch.order_stop()
            return
        now = time.monotonic()
        recent = {name: at for name, at in self._unborn.items() if now - at < REMEMBER_STOPPED_S}
        self._unborn = recent | {replica_id: now}

    def _watch(self, kept: SavedReplica) -> None:
        watch = self._watches[kept.order.replica_id] = ReplicaManager(kept, self._host)

        async def run_and_forget() -> None:
            await watch.run()
            await asyncio.sleep(REMEMBER_STOPPED_S)
            self._forget(kept.order.replica_id)

        self._watch_tasks[kept.order.replica_id] = self._tasks.create_task(run_and_forget())

    def _forget(self, replica_id: str) -> asyncio.Task[None]:
        """Also from the roster, which holds its key and its command. Returns the task that watched it."""
        del self._watches[replica_id]
        self._record()
        return self._watch_tasks.pop(replica_id)

    def _live(self) -> list[SavedReplica]:
        return [
            watch.kept for watch in self._watches.values() if watch.kept.report.state != ReplicaState.STOPPED
        ]

    def _record(self) -> OSError | None:
        """A full disk must not end the watch over the replicas that run."""
        self._changed.set()
        self._log_changes()
        try:
            state_file.save(self._settings.roster, [watch.kept for watch in self._watches.values()])
        except OSError as error:
            logger.error("Cannot write the roster: %s", error)
            return error
        return None

    def _log_changes(self) -> None:
        states = {name: watch.kept.report.state for name, watch in self._watches.items()}
        for name, state in states.items() - self._logged.items():
            kept = self._watches[name].kept
            logger.info("%s of %s is %s. %s", name, kept.order.fleet_name, state.value, kept.report.reason)
        self._logged = states
