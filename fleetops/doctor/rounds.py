"""The checks in order, and what each needs."""

from collections.abc import Callable, Iterator

from django.conf import settings
from django.db import DatabaseError, InterfaceError
from redis import RedisError

from fleetops.doctor import fleets, host, shared, stored
from fleetops.doctor.findings import Finding, Findings, Status, fault
from fleetops.storage.diagnosis import cause_of, remedy_for

REDIS, DATABASE = "redis", "database"
CHECKS: list[tuple[str, Callable[[], Findings], set[str]]] = [
    (REDIS, shared.redis, set()),
    (DATABASE, stored.database, set()),
    ("keys", stored.keys, {DATABASE}),
    ("keys", stored.modes, set()),
    ("keys", stored.temporary_files, set()),
    ("disk", host.disk, set()),
    ("clocks", shared.clocks, {REDIS}),
    ("clocks", stored.clock, {DATABASE}),
    ("processes", shared.processes, {REDIS}),
    ("nodes", fleets.nodes, {REDIS, DATABASE}),
    ("devices", host.gpus, set()),
    ("nodes", shared.node_software_and_gpus, {REDIS}),
    ("fleets", fleets.alerts, {DATABASE}),
    ("record", stored.record, {DATABASE}),
]


def examine() -> Iterator[tuple[str, Finding]]:
    home = settings.HOME
    is_only_a_node = (home.path / "node").is_dir() and not home.secret_key.exists()
    unusable, skipped = set[str](), set[str]()
    for name, check, needs in CHECKS:
        if is_only_a_node and DATABASE in {name, *needs}:
            continue
        if lacking := needs & unusable:
            if name not in skipped:
                yield name, Finding(Status.SKIPPED, f"Mend {' and '.join(sorted(lacking))} first.")
            skipped.add(name)
            continue
        for finding in _guarded(check):
            if finding.status == Status.FAULT:
                unusable.add(name)
            yield name, finding


def _guarded(check: Callable[[], Findings]) -> Findings:
    try:
        yield from check()
    except (DatabaseError, InterfaceError) as error:
        yield fault(f"The check failed: {cause_of(error)}", remedy_for(error))
    except (RedisError, OSError) as error:
        yield fault(f"The check failed: {' '.join(str(error).split())}", "Mend that, and run this again.")
