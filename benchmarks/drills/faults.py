"""Each does its harm, and undoes only what an operator would: it restarts `up`, or an outside service."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks.drills.stage import Stage

AWAY_S, FROZEN_S, FULL_S, STEPPED_S = 30, 20, 20, 25
HOUR_S = 3600


@dataclass(frozen=True)
class Fault:
    happen: Callable[[Stage], None]
    # What must never fail meanwhile.
    spares: tuple[str, ...] = ("requests", "pages")


def kill(role: str, stage: Stage) -> None:
    stage.one(role).kill()


def kill_up(stage: Stage) -> None:
    kill("up", stage)
    time.sleep(5)
    stage.start_up()


def freeze_a_replica(stage: Stage) -> None:
    """It is never thawed."""
    stage.one("replica").suspend()
    time.sleep(FROZEN_S)


def restart_redis(stage: Stage) -> None:
    stage.redis.stop()
    stage.redis.start()


def take_redis_away(stage: Stage) -> None:
    """Frozen, as behind a cut cable: nobody is told."""
    process = stage.redis.server.family()[0]
    process.suspend()
    time.sleep(AWAY_S)
    process.resume()


def take_the_database_away(stage: Stage) -> None:
    """PostgreSQL freezes, and then crashes. SQLite's lock is held by another program."""
    if server := stage.postgresql:
        leader = server.process()
        assert leader
        leader.suspend()
        for each in (frozen := [leader, *leader.children()]):
            with suppress(psutil.NoSuchProcess):
                each.suspend()
        time.sleep(AWAY_S / 2)
        for each in frozen:
            with suppress(psutil.NoSuchProcess):
                each.resume()
        server.crash()
        time.sleep(AWAY_S / 2)
        server.start()
        return
    with closing(sqlite3.connect(stage.home / "fleetops.sqlite3", timeout=20)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        time.sleep(AWAY_S)


def fill_the_disk(stage: Stage) -> None:
    """The keeper and a replica die meanwhile, since starting them again writes files."""
    filler = stage.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        for second in range(FULL_S):
            with suppress(OSError):
                while file.write(bytes(2**20)):
                    pass
            if role := {3: "keeper", 8: "replica"}.get(second):
                kill(role, stage)
            time.sleep(1)
    filler.unlink()
    if stage.postgresql and not stage.postgresql.process():
        stage.postgresql.start()


def step_the_clock(site_s: int, services_s: int, stage: Stage) -> None:
    stage.site_clock.step_to(site_s)
    stage.services_clock.step_to(services_s)
    time.sleep(STEPPED_S)


def step_back_and_kill(stage: Stage) -> None:
    """Whatever dies just after has left a sign of life that is dated an hour ahead."""
    stage.site_clock.step_to(-HOUR_S)
    stage.services_clock.step_to(-HOUR_S)
    kill("beat", stage)
    kill("web", stage)
    time.sleep(STEPPED_S)


FAULTS = {
    "kill-replica": Fault(partial(kill, "replica")),
    "kill-web-worker": Fault(partial(kill, "web"), ()),
    "kill-celery-worker": Fault(partial(kill, "worker")),
    "kill-beat": Fault(partial(kill, "beat")),
    "kill-keeper": Fault(partial(kill, "keeper")),
    "kill-up": Fault(kill_up, ()),
    "freeze-replica": Fault(freeze_a_replica),
    "restart-redis-empty": Fault(restart_redis),
    "redis-away": Fault(take_redis_away),
    "database-away": Fault(take_the_database_away, ("requests",)),
    "disk-full": Fault(fill_the_disk, ("requests",)),
    "site-clock-ahead": Fault(partial(step_the_clock, HOUR_S, 0)),
    "all-clocks-ahead": Fault(partial(step_the_clock, HOUR_S, HOUR_S)),
    "all-clocks-back": Fault(partial(step_the_clock, 0, 0)),
    "all-clocks-back-and-kill": Fault(step_back_and_kill, ()),
}
