"""One drill: load, a fault, a new decision, and then what must hold."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator

import httpx2

from benchmarks.drills.faults import Fault
from benchmarks.drills.load import Seen, under_load
from benchmarks.drills.stage import Stage
from benchmarks.report import Row
from benchmarks.router.loopback import url_of
from benchmarks.router.upstreams.wire import MODEL
from serving.protocol import redis_keys, routing_table
from serving.protocol.redis_clients import connect

# Requests a second, of about a second each: two thirds of the smaller size's slots.
RATE, SIZES = 15, (3, 4)
BEFORE_S, AFTER_S, RECOVERY_S = 4, 6, 120
SITES_OWN = {"up": 1, "web": 3, "worker": 1, "sizing": 1, "advice": 1, "beat": 1, "keeper": 1}


class Drills:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._size, self._head = stage, SIZES[0], list[str]()
        self._acknowledged: dict[int, str] = {}
        stage.add_fleet("--fixed", str(self._size))
        stage.up.wait_until(self._has_its_size)

    def run(self, name: str, fault: Fault) -> tuple[Row, list[str]]:
        """Gives its row, and what did not hold."""
        with under_load(self._stage.router, RATE) as seen:
            time.sleep(BEFORE_S)
            fault.happen(self._stage)
            ended_at = time.monotonic()
            recovered = _within(RECOVERY_S, self._has_its_size) and self._obeys_a_decision()
            recovery_s = time.monotonic() - ended_at
            time.sleep(AFTER_S)
            is_measured = _within(30, lambda: bool(self._stage.fleet()["recent"][0]["requests"]))
        self._acknowledged |= seen.acknowledged
        broken = [*_of_callers(seen, fault), *self._of_the_record(), *self._of_the_fleet()]
        broken += [] if recovered else ["the size is not the decided one"]
        broken += [] if is_measured else ["no figures are kept"]
        row: Row = {
            "drill": name,
            "requests": _told(seen.requests),
            "slowest, s": seen.slowest_s,
            "pages": _told(seen.pages),
            "writes": _told(seen.writes),
            "new size in force, s": recovery_s if recovered else None,
            "result": "; ".join(broken) or "held",
        }
        return row, broken

    def _has_its_size(self) -> bool:
        replicas = self._stage.fleet().get("replicas", ())
        running = {each.pid for each in self._stage.processes()}
        return [(each["state"], each["pid"] in running) for each in replicas] == [
            ("ready", True)
        ] * self._size

    def _obeys_a_decision(self) -> bool:
        self._size = sum(SIZES) - self._size
        self._stage.run("decide", MODEL, "--fixed", str(self._size), "--why", "After a drill.")
        return _within(RECOVERY_S, self._has_its_size)

    def _of_the_record(self) -> Iterator[str]:
        url = url_of(self._stage.port)
        if (verified := self._stage.attempt("verify", url, "--json", *self._head)).returncode:
            yield verified.stderr.strip()
            return
        self._head = ["--since", json.loads(verified.stdout)["head"]]
        with httpx2.Client(trust_env=False) as client:
            for seq, text in self._acknowledged.items():
                if text not in client.get(f"{url}/log/{seq:06}.body.json").text:
                    yield f"entry {seq} is lost"

    def _of_the_fleet(self) -> Iterator[str]:
        redis = connect(self._stage.redis.url)

        def held() -> list[str]:
            # A fleet's turn is a place in its rotation.
            return [
                name
                for name, count in redis.hscan_iter(redis_keys.COUNTS)
                if name[:4] != "turn" and float(count)
            ]

        if not _within(15, lambda: not held()):
            yield f"still counted: {held()}"
        if not _within(15, lambda: routing_table.live_routers(redis) == SITES_OWN["web"] - 1):
            yield "a dead router is still counted"
        expected = Counter(SITES_OWN | {"replica": self._size, "gate": self._size})
        if not _within(30, lambda: Counter(self._stage.roles().values()) == expected):
            found = Counter(self._stage.roles().values())
            yield f"processes over: {dict(found - expected)}, missing: {dict(expected - found)}"


def _of_callers(seen: Seen, fault: Fault) -> Iterator[str]:
    for kind in ("requests", "pages", "writes"):
        for ending, count in getattr(seen, kind).items():
            if ending in ("hung", "wrong") or (ending != "ok" and kind in fault.spares):
                yield f"{count} {kind}: {ending}"


def _told(endings: Counter[str]) -> str:
    failed = ", ".join(f"{count} {ending}" for ending, count in endings.items() if ending != "ok")
    return f"{endings.total():,}" + (f" ({failed})" if failed else "")


def _within(seconds: float, holds: Callable[[], bool]) -> bool:
    give_up_at = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(0.25)
    return True
