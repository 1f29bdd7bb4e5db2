"""A request's way from the queue to an answer."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from serving.api.errors import ApiError
from serving.connections import connect_async
from serving.router.callers import Route
from serving.router.exchange import Exchange
from serving.router.ledger import Ledger, Limits
from serving.router.meter import Meter
from serving.router.relay import ReplicaFailed, open_session, relay

logger = logging.getLogger(__name__)

# Few enough that a request which crashes replicas cannot take a whole fleet.
ATTEMPTS = 3


@dataclass(frozen=True)
class Dispatcher:
    ledger: Ledger
    meter: Meter
    session: aiohttp.ClientSession

    async def dispatch(self, exchange: Exchange, route: Route, body: dict[str, Any]) -> None:
        if route.switched_off:
            message = f"The decision in force gives {route.name} no replicas."
            raise ApiError(503, message, code="no_replicas")
        queue_ms = None
        try:
            for _ in range(ATTEMPTS):
                async with self.ledger.slot(route.fleet_id, exchange.arrived_at) as target:
                    queue_ms = exchange.elapsed_ms() if queue_ms is None else queue_ms
                    exchange.reply_headers["x-fleetops-replica"] = target.replica_id
                    exchange.reply_headers["x-fleetops-queue-ms"] = str(round(queue_ms))
                    try:
                        return await relay(self.session, target, exchange, body)
                    except ReplicaFailed as failure:
                        logger.warning("Request %s: %s: %s", exchange.request_id, target.replica_id, failure)
                        self.ledger.suspect(target.replica_id)
                if exchange.streaming:
                    raise ApiError(502, "The replica failed in mid-answer.", code="replica_failed")
            raise ApiError(502, f"The request failed on a replica {ATTEMPTS} times.", code="replica_failed")
        finally:
            # A request that never got a slot counts with the time that it waited.
            self.meter.count_queue_time(
                route.fleet_id, exchange.elapsed_ms() if queue_ms is None else queue_ms
            )


@asynccontextmanager
async def open_dispatcher(redis_url: str, limits: Limits) -> AsyncIterator[Dispatcher]:
    async with connect_async(redis_url) as redis, open_session() as session:
        meter = Meter(redis)
        ledger = Ledger(redis, meter, limits)
        running = asyncio.create_task(ledger.run())
        try:
            yield Dispatcher(ledger, meter, session)
        finally:
            ledger.close()
            await running
