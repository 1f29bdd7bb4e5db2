"""The faults. Each repairs only what an operator would: it restarts `up`, or an external service."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks.drills.site import DrillSite

OUTAGE_S, FROZEN_S, FULL_S, STEPPED_S = 30, 20, 20, 25
HOUR_S = 3600


@dataclass(frozen=True)
class Fault:
    inject: Callable[[DrillSite], None]
    must_not_fail: tuple[str, ...] = ("requests", "pages")


def kill(role: str, site: DrillSite) -> None:
    site.one(role).kill()


def kill_up(site: DrillSite) -> None:
    kill("up", site)
    time.sleep(5)
    site.start_up()


def freeze_a_replica(site: DrillSite) -> None:
    """The replica is never resumed."""
    site.one("replica").suspend()
    time.sleep(FROZEN_S)


def restart_redis(site: DrillSite) -> None:
    site.redis.stop()
    site.redis.start()


def freeze_redis(site: DrillSite) -> None:
    """Suspends Redis. As with a cut cable, no connection is closed."""
    process = site.redis.server.family()[0]
    process.suspend()
    time.sleep(OUTAGE_S)
    process.resume()


def freeze_the_database(site: DrillSite) -> None:
    """PostgreSQL freezes, and then crashes. SQLite is locked by another program."""
    if server := site.postgresql:
        leader = server.process()
        assert leader
        leader.suspend()
        for each in (frozen := [leader, *leader.children()]):
            with suppress(psutil.NoSuchProcess):
                each.suspend()
        time.sleep(OUTAGE_S / 2)
        for each in frozen:
            with suppress(psutil.NoSuchProcess):
                each.resume()
        server.crash()
        time.sleep(OUTAGE_S / 2)
        server.start()
        return
    with closing(sqlite3.connect(site.home / "fleetops.sqlite3", timeout=20)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        time.sleep(OUTAGE_S)


def fill_the_disk(site: DrillSite) -> None:
    """Also kills the node agent and a replica, since restarting them writes files."""
    filler = site.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        for second in range(FULL_S):
            with suppress(OSError):
                while file.write(bytes(2**20)):
                    pass
            if role := {3: "node agent", 8: "replica"}.get(second):
                kill(role, site)
            time.sleep(1)
    filler.unlink()
    if site.postgresql and not site.postgresql.process():
        site.postgresql.start()


def step_the_clock(site_s: int, services_s: int, site: DrillSite) -> None:
    site.site_clock.step_to(site_s)
    site.services_clock.step_to(services_s)
    time.sleep(STEPPED_S)


def step_back_and_kill(site: DrillSite) -> None:
    """A process that dies just after the step leaves a heartbeat that is dated an hour ahead."""
    site.site_clock.step_to(-HOUR_S)
    site.services_clock.step_to(-HOUR_S)
    kill("beat", site)
    kill("web", site)
    time.sleep(STEPPED_S)


FAULTS = {
    "kill-replica": Fault(partial(kill, "replica")),
    "kill-web-worker": Fault(partial(kill, "web"), ()),
    "kill-celery-worker": Fault(partial(kill, "worker")),
    "kill-beat": Fault(partial(kill, "beat")),
    "kill-node-agent": Fault(partial(kill, "node agent")),
    "kill-up": Fault(kill_up, ()),
    "freeze-replica": Fault(freeze_a_replica),
    "restart-redis-empty": Fault(restart_redis),
    "redis-unreachable": Fault(freeze_redis),
    "database-unreachable": Fault(freeze_the_database, ("requests",)),
    "disk-full": Fault(fill_the_disk, ("requests",)),
    "site-clock-ahead": Fault(partial(step_the_clock, HOUR_S, 0)),
    "all-clocks-ahead": Fault(partial(step_the_clock, HOUR_S, HOUR_S)),
    "all-clocks-back": Fault(partial(step_the_clock, 0, 0)),
    "all-clocks-back-and-kill": Fault(step_back_and_kill, ()),
}
