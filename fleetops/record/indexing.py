"""Stores a new entry's body, and does to the other tables what the entry says."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from django.db import connection, transaction

from fleetops.record.models import Body, Entry, Kind, Link, Relation, Signer, is_routine


def store(entry: Entry, content: bytes, author_signature: bytes, signer: str) -> None:
    envelope, body = json.loads(bytes(entry.envelope)), json.loads(content)
    fleet = body["fleet"] or {"id": "", "name": ""}
    Body.objects.create(
        entry=entry,
        content=content,
        author_signature=author_signature,
        signer=signer,
        public=not envelope["withheld"],
        kind=body["kind"],
        routine=is_routine(body["kind"], body),
        fleet_id=fleet["id"],
        fleet_name=fleet["name"],
        author=body["author"]["name"],
    )
    Link.objects.bulk_create(
        Link(source_id=entry.seq, relation=relation, target_id=target)
        for relation, target in references(body)
    )
    if body["kind"] == Kind.KEY:
        _change_signers(entry, body)
    # A redaction restates them, for a site that catches up and never had the release itself.
    if body.get("releases"):
        Body.objects.filter(entry__in=body["releases"]).update(public=True)
    if envelope["redacts"]:
        _erase_body(envelope["redacts"], entry)


def store_without_body(entry: Entry, fleet: Mapping[str, str] | None) -> None:
    """For an entry that was taken from a copy in which it is withheld or redacted."""
    envelope = json.loads(bytes(entry.envelope))
    Body.objects.create(
        entry=entry,
        public=not envelope["withheld"],
        kind=envelope["kind"],
        routine=is_routine(envelope["kind"], {}),
        fleet_id=fleet["id"] if fleet else "",
        fleet_name=fleet["name"] if fleet else "",
    )
    if envelope["redacts"]:
        _erase_body(envelope["redacts"], entry)


def references(body: Mapping[str, Any]) -> Iterator[tuple[Relation, int]]:
    for relation in Relation:
        stated = body.get(relation)
        if stated and relation == Relation.REPLACES:
            stated = Entry.objects.values_list("seq", flat=True).get(digest=stated)
        for seq in [stated] if isinstance(stated, int) else stated or []:
            yield relation, seq


def _change_signers(entry: Entry, body: Mapping[str, Any]) -> None:
    if body["retires"]:
        Signer.objects.filter(fingerprint=body["retires"]["fingerprint"]).update(retired=entry)
    if body["adds"]:
        Signer.objects.create(added=entry, **body["adds"])


def _erase_body(seq: int, redaction: Entry) -> None:
    row = Body.objects.filter(entry=seq)
    row.update(content=b"", author_signature=b"", signer="", author="", words="", redacted_by=redaction)
    # An outcome that stayed folded would reveal its verdict.
    row.filter(kind=Kind.OUTCOME).update(routine=False)
    # What it did to other entries stays done.
    lasting = [Relation.REPLACES, Relation.REDACTS, Relation.SUPERSEDES]
    Link.objects.filter(source=seq).exclude(relation__in=lasting).delete()
    if connection.vendor == "sqlite":
        # secure_delete blanks the database's pages; the write-ahead log still has the old ones.
        transaction.on_commit(
            lambda: connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)"), robust=True
        )
