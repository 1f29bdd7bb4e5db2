"""Lets only one controller process work at a time, by a lock that is released if its owner dies."""

import fcntl
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.db import InterfaceError, OperationalError, connection
from redis import RedisError

logger = logging.getLogger(__name__)

POLL_S = 0.05


def try_lock(name: str, work: Callable[[], object], *, wait_s: float, silence_s: int) -> None:
    """Runs periodic work under a lock. It is skipped if the lock stays taken, or a service is unreachable."""
    give_up_at = time.monotonic() + wait_s
    try:
        with _file_lock(name) if connection.vendor == "sqlite" else _advisory_lock(name, silence_s) as take:
            while not take():
                if time.monotonic() >= give_up_at:
                    return
                time.sleep(POLL_S)
            work()
    except (OperationalError, InterfaceError, RedisError, OSError) as error:
        logger.warning("The periodic %s work was interrupted: %s", name, " ".join(str(error).split()))


@contextmanager
def _advisory_lock(name: str, silence_s: int) -> Iterator[Callable[[], bool]]:
    """A PostgreSQL lock. An owner that is frozen or cut off loses its session, so it cannot write either."""

    def take() -> bool:
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pg_try_advisory_lock(%(key)s), set_config('idle_session_timeout', %(limit)s, false), "
                "set_config('idle_in_transaction_session_timeout', %(limit)s, false)",
                {"key": zlib.crc32(f"fleetops {name}".encode()), "limit": f"{silence_s}s"},
            )
            return bool(cursor.fetchone()[0])

    try:
        yield take
    finally:
        connection.close()


@contextmanager
def _file_lock(name: str) -> Iterator[Callable[[], bool]]:
    with Path(f"{connection.settings_dict['NAME']}.{name}.lock").open("a") as file:

        def take() -> bool:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        yield take
