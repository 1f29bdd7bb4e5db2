"""Making a site from a backup. Until the new one is whole and verifies, nothing is changed."""

import secrets
from dataclasses import dataclass

from django.conf import settings
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction

from fleetops.errors import Refusal
from fleetops.fleets.reconcile import record_shutdown
from fleetops.progress import counting
from fleetops.record import files, log, site_key
from fleetops.record.models import Entry, Kind, Signer
from fleetops.record.verify import Invalid, verify_files
from fleetops.storage import archive, schema, staging, tables
from fleetops.storage.catching_up import CaughtUp, catch_up_from
from fleetops.storage.making_way import keep_any_other_key, making_way
from fleetops.times import rfc3339
from serving.files import write_private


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
    with making_way(manifest.log, keys, asked=replace) as replaced, staging.empty_database():
        _load(source)
        with transaction.atomic():
            later = CaughtUp() if catch_up is None else catch_up_from(catch_up)
            _verify()
            pem = _good_key(keys)
            with site_key.lent(pem):
                entry = _say_so(manifest, later)
                later.restate_configurations()
            record_shutdown()
        keep_any_other_key(set(Signer.objects.values_list("fingerprint", flat=True)), asked=replace)
        # As in a rotation, it becomes the site's key only once the database says so.
        write_private(home.next_signing_key, pem)
    log.open_record()
    write_private(home.secret_key, source.archive.read(archive.SECRET_KEY) or secrets.token_hex(32).encode())
    warnings = [
        f"Users, passwords, grants and API keys are as they were at {manifest.made_at:%Y-%m-%d %H:%M} UTC. "
        "Revoke again whatever was revoked since.",
        *later.warnings,
    ]
    if replaced.entries >= entry.seq:
        warnings.append(
            f"The site that was here had {replaced.entries} entries. Those from {entry.seq} on are not on "
            "this record, and whoever has read them will find it rewritten."
        )
    copy = str(replaced.copies[0]) if replaced.copies else None
    return Restored(manifest.log, manifest.entries, later.head, entry.seq, later.unrecovered, copy, warnings)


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


def _say_so(manifest: archive.Manifest, later: CaughtUp) -> Entry:
    made_at, last = manifest.made_at, later.head or manifest.entries
    text = f"The backup was made at {made_at:%Y-%m-%d %H:%M} UTC, and ended with entry {manifest.entries}."
    if later.head:
        text += f" The entries after it, up to {last}, were taken from a copy of the record."
    if later.unrecovered:
        text += f" That copy lacked the withheld bodies of {len(later.unrecovered)} of them."
    text += f" Whatever had been published after entry {last} is no longer on the record."
    details = {
        "backup": {"seq": manifest.entries, "head": manifest.head, "time": rfc3339(made_at)},
        "caught_up_to": later.head,
        "unrecovered": later.unrecovered,
    }
    return log.append(log.Draft(log.compose(Kind.RESTORE, details, text=text)))
