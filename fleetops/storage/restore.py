"""Making a site from a backup. Until the new one is whole and verifies, nothing is changed."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

from django.conf import settings
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction

from fleetops.errors import Refusal
from fleetops.fleets.controller.reconcile import record_shutdown
from fleetops.progress import counting
from fleetops.record import files, log, site_key
from fleetops.record.models import Entry, Kind, Signer
from fleetops.record.verify import Invalid, verify_files
from fleetops.storage import archive, schema, staging, tables, temp_files
from fleetops.storage.catch_up import catch_up_from
from fleetops.storage.overwrite_checks import (
    Replaced,
    check_what_a_move_leaves,
    checked_overwrite,
    keep_any_other_key,
)
from fleetops.storage.restore_warnings import RestoreWarnings
from fleetops.times import rfc3339
from serving.system.files import write_private


@dataclass(frozen=True)
class Restored:
    log: str
    backup_entries: int
    caught_up_to: int | None
    # The one that says so.
    entry: int
    unrecovered: list[int]
    replaced_site: str | None
    warnings: list[str]


def restore(source: archive.Backup, *, catch_up: str | None = None, replace: bool = False) -> Restored:
    manifest, home = source.manifest, settings.HOME
    pems = map(source.archive.read, source.names(archive.SIGNING_KEYS))
    keys = site_key.in_home() | site_key.by_fingerprint(pems)
    with (
        temp_files.restoring(),
        checked_overwrite(manifest.log, keys, asked=replace) as replaced,
        staging.empty_database(),
    ):
        _load(source)
        with transaction.atomic():
            is_whole = _carry_over(replaced)
            if catch_up is not None:
                catch_up_from(catch_up)
            _verify()
            last, pem, aftermath = log.head(), _good_key(keys), RestoreWarnings(manifest.entries)
            warnings = [] if is_whole else [_what_may_be_lost(last, replaced)]
            warnings += [*aftermath.warnings(), *check_what_a_move_leaves(last)]
            caught_up_to, lost = last.seq if last.seq > manifest.entries else None, list(aftermath.lost)
            with site_key.lent(pem):
                entry = _say_so(manifest, caught_up_to, lost)
                aftermath.restate_configurations()
            record_shutdown()
        keep_any_other_key(set(Signer.objects.values_list("fingerprint", flat=True)), asked=replace)
        # As in a rotation, it becomes the site's key only once the database says so.
        write_private(home.next_signing_key, pem)
    log.open_record()
    write_private(home.secret_key, source.archive.read(archive.SECRET_KEY) or secrets.token_hex(32).encode())
    warnings.append(
        f"Users, passwords, grants and API keys are as they were at {manifest.made_at:%Y-%m-%d %H:%M} UTC. "
        "Revoke again whatever was revoked since."
    )
    warnings.append("Imports and withdrawals that were made after the backup are lost. Make them again.")
    copy = str(replaced.copies[0]) if replaced.copies else None
    return Restored(manifest.log, manifest.entries, caught_up_to, entry.seq, lost, copy, warnings)


def _carry_over(replaced: Replaced) -> bool:
    """The record goes on from where the replaced site left it, so that no redaction is undone."""
    if replaced.record:
        with suppress(Refusal), transaction.atomic():
            catch_up_from(str(replaced.record))
            return True
    return False


def _what_may_be_lost(last: Entry, replaced: Replaced) -> str:
    return "The record that was here is damaged, or differs from the backup's. " * bool(replaced.copies) + (
        f"Any entry after {last.seq}, of {last.time:%Y-%m-%d %H:%M:%S} UTC, is dropped, redactions too, and "
        "whoever has read one will find the record rewritten. If a later copy exists, restore into an empty "
        "home and database again, with --catch-up."
    )


def _load(source: archive.Backup) -> None:
    """Into the tables as they were when it was written. From there it is migrated like any older database."""
    schema.migrate_to(source.manifest.migrations)
    lasting = tables.lasting(schema.models_at(source.manifest.migrations))
    with transaction.atomic():
        for name in counting("Restoring", lasting, len(lasting), "tables"):
            if (part := f"{archive.TABLES}{name}.jsonl") not in source.manifest.sha256:
                raise Refusal(f"The backup lacks the table {name}. Nothing was changed. Use another copy.")
            with source.archive.open(part) as lines:
                tables.load(lasting[name], lines)
        connection.check_constraints()
    schema.migrate_to(schema.known_migrations())
    emit_post_migrate_signal(0, False, connection.alias)


def _verify() -> None:
    try:
        verify_files(files.stored_files())
    except Invalid as fault:
        raise Refusal(f"The backup's record does not verify. {fault} Nothing was changed.") from None


def _good_key(keys: dict[str, bytes]) -> bytes:
    if (good := site_key.good_fingerprint()) not in keys:
        raise Refusal(
            f"The site's key has been changed to {good}, which this backup lacks. Nothing was changed. "
            f"Use the backup that the rotation wrote, or put that key in {settings.HOME.signing_key}."
        )
    return keys[good]


def _say_so(manifest: archive.BackupManifest, caught_up_to: int | None, lost: list[int]) -> Entry:
    made_at, last = manifest.made_at, caught_up_to or manifest.entries
    text = f"The backup was made at {made_at:%Y-%m-%d %H:%M} UTC, and ended with entry {manifest.entries}."
    if caught_up_to:
        text += f" The entries after it, up to {last}, were taken from a copy of the record."
    if lost:
        text += f" That copy lacked the withheld bodies of {len(lost)} of them."
    text += f" If anything was published after entry {last}, it is no longer on the record."
    details = {
        "backup": {"seq": manifest.entries, "head": manifest.head, "time": rfc3339(made_at)},
        "caught_up_to": caught_up_to,
        "unrecovered": lost,
    }
    return log.append(log.Draft(log.compose(Kind.RESTORE, details, text=text)))
