"""Presents the stored record as the files under /log/, which verifiers read."""

import re
from functools import lru_cache
from pathlib import Path

from fleetops.access.permissions import FleetScope
from fleetops.record import format as fmt
from fleetops.record import log
from fleetops.record.models import Body, Entry, Signer
from fleetops.record.sources import Fetch
from fleetops.record.visibility import Reader

ENTRY_FILE = re.compile(r"([0-9]{6,15})\..+")
VERIFY_SCRIPT = Path(__file__).with_name("verify.sh")
BATCH = 100


def read_file(reader: Reader, name: str) -> bytes | None:
    if name == fmt.HEAD:
        return head_file(log.head())
    if name == fmt.SIGNERS:
        return signers_file(log.head())
    match = ENTRY_FILE.fullmatch(name)
    row = reader.listed().filter(entry=int(match[1])).first() if match else None
    return entry_files(reader, row).get(name) if row else None


def stored_files() -> Fetch:
    """Gives every file, including withheld bodies. It caches batches, for a verifier that reads in order."""
    reader = Reader(FleetScope(everywhere=True))

    @lru_cache(maxsize=4)
    def batch(number: int) -> dict[str, bytes | None]:
        rows = reader.listed().filter(entry__gte=number * BATCH, entry__lt=(number + 1) * BATCH)
        return {name: content for row in rows for name, content in entry_files(reader, row).items()}

    def fetch(name: str) -> bytes | None:
        if match := ENTRY_FILE.fullmatch(name):
            return batch(int(match[1]) // BATCH).get(name)
        # The verifier rereads HEAD when the record may have grown, so the cache may be stale.
        batch.cache_clear()
        return read_file(reader, name)

    return fetch


def entry_files(reader: Reader, row: Body) -> dict[str, bytes | None]:
    """An entry's files by name. None means that a file does not exist, or that the reader may not read it."""
    readable = reader.may_read(row)
    stored = {
        fmt.ENVELOPE: row.entry.envelope,
        fmt.SIGNATURE: row.entry.signature,
        fmt.BODY: row.content if readable else b"",
        fmt.AUTHOR_SIGNATURE: row.author_signature if readable else b"",
    }
    return {fmt.file_name(row.entry_id, suffix): bytes(data) or None for suffix, data in stored.items()}


def head_file(head: Entry) -> bytes:
    return f"{head.seq} {head.digest}\n".encode()


def signers_file(head: Entry) -> bytes:
    """The allowed_signers file. Retired keys stay in it, so that old entries verify."""
    lines = []
    for signer in Signer.objects.filter(added__lte=head.seq).order_by("added_id"):
        retired = signer.retired_id and signer.retired_id <= head.seq
        until = f" to entry {signer.retired_id}" if retired else ""
        # OpenSSH cannot limit a key to a range of entries, so only a comment gives the range.
        lines.append(f"# Good from entry {signer.added_id}{until}")
        lines.append(fmt.signer_line(signer.principal, signer.public_key))
    return "".join(f"{line}\n" for line in lines).encode()
