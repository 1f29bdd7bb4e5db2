"""The record as the files that a stranger verifies."""

import re
from functools import lru_cache
from pathlib import Path

from fleetops.access.permissions import FleetScope
from fleetops.record import log
from fleetops.record.format import (
    AUTHOR_SIGNATURE,
    BODY,
    ENVELOPE,
    HEAD,
    SIGNATURE,
    SIGNERS,
    file_name,
    signer_line,
)
from fleetops.record.models import Body, Entry, Signer
from fleetops.record.sources import Fetch
from fleetops.record.visibility import Reader

ENTRY_FILE = re.compile(r"([0-9]{6,15})\..+")
VERIFY_SCRIPT = Path(__file__).with_name("verify.sh")
BATCH = 100


def read_file(reader: Reader, name: str) -> bytes | None:
    if name == HEAD:
        return head_file(log.head())
    if name == SIGNERS:
        return signers_file(log.head())
    match = ENTRY_FILE.fullmatch(name)
    row = reader.listed().filter(entry=int(match[1])).first() if match else None
    return entry_files(reader, row).get(name) if row else None


def stored_files() -> Fetch:
    """Every file, withheld bodies too, for a verifier that goes through them in order."""
    reader = Reader(FleetScope(everywhere=True))

    @lru_cache(maxsize=4)
    def batch(number: int) -> dict[str, bytes | None]:
        rows = reader.listed().filter(entry__gte=number * BATCH, entry__lt=(number + 1) * BATCH)
        return {name: content for row in rows for name, content in entry_files(reader, row).items()}

    def fetch(name: str) -> bytes | None:
        if match := ENTRY_FILE.fullmatch(name):
            return batch(int(match[1]) // BATCH).get(name)
        # The verifier asks again when the record has grown.
        batch.cache_clear()
        return read_file(reader, name)

    return fetch


def entry_files(reader: Reader, row: Body) -> dict[str, bytes | None]:
    """None for a file that this reader does not get, or that does not exist."""
    readable = reader.may_read(row)
    stored = {
        ENVELOPE: row.entry.envelope,
        SIGNATURE: row.entry.signature,
        BODY: row.content if readable else b"",
        AUTHOR_SIGNATURE: row.author_signature if readable else b"",
    }
    return {file_name(row.entry_id, ending): bytes(content) or None for ending, content in stored.items()}


def head_file(head: Entry) -> bytes:
    return f"{head.seq} {head.digest}\n".encode()


def signers_file(head: Entry) -> bytes:
    """Retired keys stay, so that old entries verify. OpenSSH cannot judge a key by seq; a comment says it."""
    lines = []
    for signer in Signer.objects.filter(added__lte=head.seq).order_by("added_id"):
        retired = signer.retired_id and signer.retired_id <= head.seq
        until = f" to entry {signer.retired_id}" if retired else ""
        lines += [
            f"# Good from entry {signer.added_id}{until}",
            signer_line(signer.principal, signer.public_key),
        ]
    return "".join(f"{line}\n" for line in lines).encode()
