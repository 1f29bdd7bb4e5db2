"""Stores the routers' arrivals per second, and a sample of requests, in ten-minute `Traffic` rows."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from fleetops.fleets.models import Fleet, Traffic
from serving.router.metrics.meter import SAMPLE_SIZE, FleetReading, MeterReading, RequestSample

BLOCK_S = Traffic.LENGTHS[Traffic.Source.MEASURED].seconds


class ArrivalBlock(msgspec.Struct):
    """The content of a measured `Traffic` row. The field names are part of the stored format."""

    # None for a second in which no router was counting.
    arrivals: list[int | None] = msgspec.field(default_factory=lambda: [None] * BLOCK_S)
    services: list[RequestSample] = []


def store(fleet: Fleet, readings: Iterable[MeterReading]) -> None:
    """Adds the readings to the fleet's blocks."""
    arrivals: defaultdict[int, int] = defaultdict(int)
    services: defaultdict[int, list[RequestSample]] = defaultdict(list)
    for reading in readings:
        fleet_reading = reading.fleets.get(fleet.id) or FleetReading()
        # Capped at one block, since a router that was frozen for longer counted nothing meanwhile.
        since = max(reading.since, reading.until - BLOCK_S, fleet.created_at.timestamp())
        for second in range(int(since), int(reading.until) + 1):
            arrivals[second] += 0
        for second, count in fleet_reading.arrivals.items():
            arrivals[second] += count
        for service in fleet_reading.services:
            services[service.arrived_at // BLOCK_S].append(service)
    for number in {second // BLOCK_S for second in arrivals} | set(services):
        started_at = datetime.fromtimestamp(number * BLOCK_S, UTC)
        stored = fleet.traffic.measured().filter(started_at=started_at)
        row = stored.first() or Traffic(fleet=fleet, started_at=started_at)
        block = _unpack(row.packed) if row.packed else ArrivalBlock()
        for index in range(BLOCK_S):
            if (added := arrivals.get(number * BLOCK_S + index)) is not None:
                block.arrivals[index] = (block.arrivals[index] or 0) + added
        by_priority = sorted(block.services + services[number], key=lambda each: each.priority)
        block.services = by_priority[:SAMPLE_SIZE]
        row.packed = zlib.compress(msgspec.msgpack.encode(block))
        row.save()


def blocks(fleet: Fleet, since: datetime, until: datetime) -> Iterator[tuple[datetime, ArrivalBlock]]:
    """Yields the start and content of each measured block that overlaps the period, oldest first."""
    for row in fleet.traffic.measured(since, until).iterator():
        yield row.started_at, _unpack(row.packed)


def _unpack(packed: bytes | memoryview) -> ArrivalBlock:
    return msgspec.msgpack.decode(zlib.decompress(packed), type=ArrivalBlock)
