"""The tasks that go on beside a router's requests."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from redis import RedisError

from serving.protocol.redis_clients import connect_async
from serving.router.admission.controller import Ledger
from serving.router.attempt import Upstreams
from serving.router.auth import Callers
from serving.router.handler import Router
from serving.router.health.in_flight import Witness
from serving.router.http_client import IDLE_S
from serving.router.metrics.meter import Meter

logger = logging.getLogger(__name__)

ROUND_S = 0.2
READING_S = 1


@asynccontextmanager
async def running_router(redis_url: str, callers: Callers) -> AsyncIterator[Router]:
    async with connect_async(redis_url) as redis:
        ledger, meter = Ledger(redis_url), Meter(redis)
        router = Router(ledger, meter, Witness(ledger, meter), Upstreams())
        stopping = asyncio.Event()
        last_words = [
            asyncio.create_task(each) for each in (ledger.run(), _leave_readings(meter, callers, stopping))
        ]
        chores = [asyncio.create_task(each) for each in (_make_rounds(router), callers.keep_fresh())]
        try:
            yield router
        finally:
            for chore in chores:
                chore.cancel()
            ledger.stop()
            stopping.set()
            router.upstreams.pool.close_idle(time.monotonic())
            await asyncio.gather(*last_words)


async def _make_rounds(router: Router) -> None:
    while True:
        await asyncio.sleep(ROUND_S)
        evidence = ""
        try:
            evidence = router.witness.make_round()
        except Exception:
            # The heartbeat must go on.
            logger.exception("A round of the requests in flight failed")
        router.ledger.heartbeat(evidence)
        router.upstreams.pool.close_idle(time.monotonic() - IDLE_S)


async def _leave_readings(meter: Meter, callers: Callers, stopping: asyncio.Event) -> None:
    last = False
    while not last:
        with suppress(TimeoutError):
            async with asyncio.timeout(READING_S):
                last = await stopping.wait()
        with suppress(RedisError):
            await meter.flush(callers.take_used())
