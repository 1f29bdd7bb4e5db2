"""What is checked and made before anything is started."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from django.core.management import call_command
from django.db import connection
from redis import RedisError

from fleetops.errors import Refusal
from fleetops.fleets import removal
from fleetops.fleets.metrics.rollups import ROLLED_AT_ONCE, roll_up
from fleetops.fleets.models import Sample
from fleetops.home import Home
from fleetops.progress import counting
from fleetops.record import triggers
from fleetops.record.log import open_record
from fleetops.storage import backup, schema
from fleetops.supervisor import first_run
from fleetops.supervisor.signals import say
from fleetops.thread import search
from serving.protocol.redis_clients import cause_of, connect
from serving.system.files import write_private

SHARED_SETTINGS = ("DATABASE_URL", "REDIS_URL", "FLEETOPS_PUBLIC_URL", "FLEETOPS_BOUND_URL")
USERS_OF_THE_DATABASE = ("up", "web", "control", "prepare")
SECOND_HOME = "Stop it, or set FLEETOPS_HOME to another folder for a second one."


@contextmanager
def sole_use_of(home: Home, command: str = "up", remedy: str = SECOND_HOME) -> Iterator[None]:
    """The kernel frees the lock when its holder dies, however it dies."""
    with (home.run / f"{command}.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise Refusal(
                f"Another `{command}` (process {lock.read().strip()}) is running on {home.path}. {remedy}"
            ) from None
        with suppress(OSError):
            os.truncate(lock.fileno(), 0)
            os.write(lock.fileno(), b"%d\n" % os.getpid())
        yield


def check_outside_redis(
    url: str, remedy: str = "Start it, correct REDIS_URL, or unset it to use a private Redis."
) -> None:
    try:
        connect(url).ping()
    except (RedisError, ValueError, TypeError) as error:
        raise Refusal(f"The Redis at REDIS_URL cannot be used ({cause_of(error)}). {remedy}") from None


def prepare_site(home: Home, demo_model: str | None) -> None:
    prepare_storage(home)
    if first_run.is_first_run():
        first_run.set_up_first_run(demo_model, say)
    share_settings(home)


def prepare_storage(home: Home) -> None:
    if connection.settings_dict["NAME"] == home.database:
        # SQLite gives its side files the same mode.
        home.database.touch(mode=0o600)
    found = schema.Schema.of_database()
    if found.pending:
        if backup.holds_a_site(found):
            # Named so that a migration that fails at every start does not fill the disk with copies.
            kept = backup.write_in_home(f"before-migration-{len(found.applied) + 1}")
            say(f"Upgrading the database. Its backup, which holds the signing key, is {kept}")
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    else:
        # A migration installs them too.
        triggers.install(connection.alias)
    open_record()
    removal.clean_up_all()
    if not home.secret_key.exists():
        write_private(home.secret_key, secrets.token_urlsafe(50).encode())
    # After an upgrade. Until it is done, the dashboards would miss what is new.
    batches = Sample.objects.filter(rolled_up=False).count() // ROLLED_AT_ONCE
    for _ in counting("Rolling up old samples", range(batches), batches, "batches"):
        roll_up()
    # After an upgrade, this reads every entry, which no reader's search should wait for.
    search.update_index()


def last_port(home: Home) -> int | None:
    with suppress(OSError, ValueError, KeyError):
        return urlsplit(str(json.loads(home.last_settings.read_text())["FLEETOPS_BOUND_URL"])).port
    return None


def share_settings(home: Home) -> None:
    """So that a command in another shell, given only the home, finds the same site."""
    chosen = {name: os.environ[name] for name in SHARED_SETTINGS if os.environ.get(name)}
    with suppress(OSError):
        write_private(home.last_settings, json.dumps(chosen).encode())


def note_redis(home: Home) -> None:
    """For `doctor` on a host that is only a node."""
    if not home.secret_key.exists():
        share_settings(home)
