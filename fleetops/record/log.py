"""Appending to the record. docs/record.md states the format."""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from fleetops.access.models import User
from fleetops.errors import Refusal
from fleetops.record.models import Body, Entry, Kind
from fleetops.record.signing import SigningKey

FORMAT = 1
SITE = "site"
ENTRY_NAMESPACE = "fleetops-entry"


def published() -> QuerySet[Entry]:
    """What anyone may read, newest first. Pages and files all start from here."""
    return Entry.objects.select_related("body").order_by("-seq")


def open_record() -> None:
    """Start the record with the site's key, or check that the key in the home is the record's."""
    path = settings.HOME.signing_key
    with transaction.atomic():
        if Entry.objects.exists():
            _site_key()
            return
        key = SigningKey.load(path) if path.exists() else SigningKey.create(path)
        added = {"principal": SITE, "public_key": key.public_key, "fingerprint": key.fingerprint}
        _write(key, Kind.KEY, author=None, fleet=None, text="", details={"adds": added})


@contextmanager
def appending() -> Iterator[None]:
    """A transaction in which nobody else appends, so that an entry and the change it records go together."""
    with transaction.atomic():
        # SQLite's transactions already exclude each other; elsewhere entry 1 serves as the lock.
        Entry.objects.select_for_update().get(seq=1)
        yield


def append(
    kind: Kind,
    details: Mapping[str, Any],
    *,
    author: User | None = None,
    fleet: Mapping[str, str] | None = None,
    text: str = "",
) -> Entry:
    """With no author, the site is the author. `fleet` holds the fleet's id and name."""
    with appending():
        return _write(_site_key(), kind, author, fleet, text, details)


def _site_key() -> SigningKey:
    key = SigningKey.load(settings.HOME.signing_key)
    if key.fingerprint != published().get(seq=1).content["log"]:
        raise Refusal(f"{settings.HOME.signing_key} is not the key that signs this record. Restore that one.")
    return key


def _write(
    key: SigningKey,
    kind: Kind,
    author: User | None,
    fleet: Mapping[str, str] | None,
    text: str,
    details: Mapping[str, Any],
) -> Entry:
    last = Entry.objects.order_by("seq").last()
    seq = last.seq + 1 if last else 1
    now = timezone.now().replace(microsecond=0)
    body = _encode(
        {
            "kind": kind.value,
            "log": key.fingerprint,
            "author": {"name": author.username, "type": "person"} if author else {"name": SITE, "type": SITE},
            "fleet": fleet,
            "text": text,
            **details,
            "salt": secrets.token_hex(16),
        }
    )
    envelope = _encode(
        {
            "format": FORMAT,
            "log": key.fingerprint,
            "seq": seq,
            "time": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "kind": kind.value,
            "prev": last.digest if last else None,
            "body": hashlib.sha256(body).hexdigest(),
            "author_sig": None,
            "withheld": False,
            "redacts": None,
        }
    )
    entry = Entry.objects.create(
        seq=seq,
        kind=kind.value,
        time=now,
        envelope=envelope,
        signature=key.sign(envelope, ENTRY_NAMESPACE),
        digest=hashlib.sha256(envelope).hexdigest(),
    )
    Body.objects.create(entry=entry, content=body, fleet_id=fleet["id"] if fleet else "")
    return entry


def _encode(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()
