"""Runs several routers' admission controllers on one Redis, through random histories."""

import asyncio
import random
from collections import Counter

import pytest

from serving.protocol import redis_keys, routing_table
from serving.protocol.routing_table import RoutingConfig, RoutingTable, Target
from serving.router.admission import redis_client
from serving.router.admission.controller import AdmissionController
from serving.router.admission.tickets import Claim
from serving.router.auth import Caller
from tests.support.router import FLEET, LIMITS

SLOTS = {"r0": 1, "r1": 2, "r2": 3, "r3": 1}
CALLERS = [Caller(key, True, {}, LIMITS[key]) for key in ("good", "other", "two-at-a-time", "hundred-tokens")]
# It always has room, so an answer from it shows that a router has caught up.
ROOMY = "roomy"


class History:
    def __init__(self, redis_server, seed):
        self.url, self.redis, self.chance = redis_server.url, redis_server.client, random.Random(seed)
        self.routers, self.claims, self.granted = {}, {}, set()
        # For each ticket, the replicas that have been in rotation while it may have been waiting.
        self.allowed = {}

    async def begin(self):
        await self.rotate()
        for _ in range(3):
            await self.start_router()

    async def start_router(self):
        admission = AdmissionController(self.url)
        self.routers[admission] = asyncio.create_task(admission.run())
        await self.catch_up()

    async def catch_up(self):
        # The second round tells each how many the others are.
        for admission in 2 * list(self.routers):
            admission.heartbeat("")
            result = admission.enqueue(claim := Claim(ROOMY, CALLERS[0], 1)).result
            while not result.done():
                await asyncio.wait([result], timeout=0.01)
                self.beat()
            admission.close(claim)
        self.allowed |= {ticket: set(self.rotating) for ticket in self.allowed if not ticket.target}

    def beat(self):
        for admission in self.routers:
            admission.heartbeat("")

    def publish(self):
        targets = [Target(name, "", "", SLOTS[name]) for name in self.rotating]
        config = RoutingConfig(
            self.chance.choice(list(routing_table.RoutingPolicy)), queue_limit=self.chance.choice([0, 3, 50])
        )
        routing_table.publish(self.redis, FLEET, RoutingTable(targets, config))
        routing_table.publish(self.redis, ROOMY, RoutingTable([Target("any", "", "", 100)]))

    async def rotate(self):
        self.rotating = self.chance.sample(list(SLOTS), self.chance.randint(0, len(SLOTS)))
        for allowed in self.allowed.values():
            allowed.update(self.rotating)
        self.publish()

    async def arrive(self, callers=CALLERS):
        claim = Claim(
            FLEET, self.chance.choice(callers), self.chance.randint(1, 50), self.chance.randint(0, 9)
        )
        self.claims[claim] = self.chance.choice(list(self.routers))
        self.allowed[self.claims[claim].enqueue(claim)] = set(self.rotating)

    async def leave(self):
        if self.claims:
            self.close(self.chance.choice(list(self.claims)))

    def close(self, claim):
        # As when a client hangs up.
        claim.ticket.result.cancel()
        self.claims.pop(claim).close(claim)

    async def retry(self):
        if claim := self.chance.choice(self.with_slots() or [None]):
            claim.tried.append(claim.ticket.target.replica_id)
            self.claims[claim].release(claim)
            self.allowed[self.claims[claim].enqueue(claim)] = set(self.rotating)

    async def update_load(self):
        for claim in self.with_slots():
            self.claims[claim].update_load(claim.ticket, self.chance.randint(1, 50))

    async def kill_router(self):
        doomed = self.chance.choice(list(self.routers))
        (task := self.routers.pop(doomed)).cancel()
        await asyncio.wait([task])
        for claim in [claim for claim, admission in self.claims.items() if admission is doomed]:
            self.close(claim)
        # In place of waiting for its lease to end.
        self.redis.zadd(redis_keys.ROUTERS, {doomed._name: 0}, xx=True)
        await self.start_router()

    async def flush(self):
        await self.catch_up()
        self.redis.flushall()
        # Keys' limits lapse until every router has registered its requests. Slots must not.
        for _ in range(5):
            await self.arrive([caller for caller in CALLERS if not caller.limits])
        await self.catch_up()

    def with_slots(self):
        return [claim for claim in self.claims if claim.ticket.target]

    def check(self):
        granted = [claim.ticket for claim in self.with_slots()]
        assert Counter(ticket.target.replica_id for ticket in granted) <= Counter(SLOTS)
        assert sum(ticket.claim.caller.key_id == "two-at-a-time" for ticket in granted) <= 2
        for ticket in granted:
            assert ticket.target.replica_id in self.allowed[ticket]
        self.granted.update(granted)
        for claim in list(self.claims):
            if claim.ticket.result.done() and claim.ticket.result.exception():
                self.close(claim)

    async def go_on(self, steps):
        weights = {self.arrive: 30, self.leave: 15, self.retry: 8, self.update_load: 4, self.rotate: 4}
        weights |= {self.catch_up: 4, self.kill_router: 1, self.flush: 1}
        for step in self.chance.choices(list(weights), list(weights.values()), k=steps):
            await step()
            # So that changes fall before, inside and after a call.
            for _ in range(self.chance.choice([0, 1, 3, 10])):
                await asyncio.sleep(0)
                self.check()

    async def serve_the_rest(self):
        self.rotating = list(SLOTS)
        self.publish()
        while self.claims:
            await self.catch_up()
            for claim in list(self.claims):
                if claim.ticket.result.done():
                    self.close(claim)
        await self.catch_up()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", range(4))
def test_slot_limits_and_the_routing_table_are_obeyed_and_all_is_released_whatever_happens(
    redis_server, all_released, monkeypatch, caplog, seed
):
    # A router that took a busy host for an outage would rightly stop being exact.
    monkeypatch.setattr(redis_client, "TIMEOUT_S", 60)

    async def live():
        history = History(redis_server, seed)
        await history.begin()
        await history.go_on(600)
        await history.serve_the_rest()
        # While the routers still run, since one that leaves takes its share of every count with it.
        await asyncio.to_thread(all_released)
        assert len(history.granted) > 20

    asyncio.run(live())
    assert "without Redis" not in caplog.text
