"""What a restore would overwrite: whether it may, and a copy of it."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from django.conf import settings
from django.db import DatabaseError, OperationalError, connection
from django.utils import timezone
from redis import RedisError

from fleetops.beat import LEASE
from fleetops.errors import Refusal
from fleetops.record import site_key
from fleetops.storage import backup, schema
from serving.connections import connect
from serving.router.rotation import live_routers

# A process that has stopped is known to Redis for up to five seconds more.
LINGERING_S = 6
REMEDY = (
    "Nothing was changed. Add --replace to overwrite it, or choose another FLEETOPS_HOME or DATABASE_URL."
)


@dataclass(frozen=True)
class Replaced:
    copies: list[Path] = field(default_factory=list)
    entries: int = 0


@contextmanager
def making_way(log: str, keys: Mapping[str, bytes], *, asked: bool) -> Iterator[Replaced]:
    replaced = Replaced() if schema.is_missing() else _copy_if_allowed(log, keys, asked)
    try:
        yield replaced
    except Refusal:
        for copy in replaced.copies:
            copy.unlink()
        raise


def keep_any_other_key(known: set[str], *, asked: bool) -> None:
    """`known` has the fingerprints of the restored record."""
    path = settings.HOME.signing_key
    if path.exists() and site_key.by_fingerprint([path.read_bytes()]).keys() - known:
        if not asked:
            raise Refusal(f"{path} is another site's key, or a later one than this backup knows. {REMEDY}")
        shutil.copy(path, f"{path}.{_stamp()}")


def _copy_if_allowed(log: str, keys: Mapping[str, bytes], asked: bool) -> Replaced:
    where = schema.describe_database()
    try:
        if not backup.holds_a_site(found := schema.Schema.of_database()):
            return Replaced()
        if backup.log_of_database(schema.models_at(found.applied)) != log:
            raise Refusal(
                f"The backup is of another site than the one in {where}. Nothing was changed. "
                "Restore it into another FLEETOPS_HOME, and an empty database."
            )
        if not asked:
            raise Refusal(f"There is a site in {where} already. {REMEDY}")
        _check_stopped()
        path = backup.path_in_home(_stamp())
        return Replaced([path], backup.write(path, keys).entries)
    except (DatabaseError, schema.TooNew, site_key.Missing) as error:
        if connection.vendor != "sqlite" or isinstance(error, OperationalError):
            raise
    if not asked:
        raise Refusal(f"{where} holds a database that this fleetops cannot open. {REMEDY}")
    connection.close()
    stamp, parts = _stamp(), [ending for ending in ("", "-wal") if Path(where + ending).exists()]
    return Replaced([Path(shutil.copy(where + ending, f"{where}.{stamp}{ending}")) for ending in parts])


def _check_stopped() -> None:
    give_up_at = time.monotonic() + LINGERING_S
    with suppress(RedisError):
        while (redis := connect(settings.REDIS_URL)).exists(LEASE) or live_routers(redis):
            if time.monotonic() > give_up_at:
                raise Refusal("The site is running. Stop `web` and `control` on every host first.")
            time.sleep(0.2)


def _stamp() -> str:
    return f"before-restore-{timezone.now():%Y%m%dT%H%M%S.%f}"
