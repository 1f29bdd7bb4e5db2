"""Copies the entries that came after a backup from an export or a mirror, and applies them."""

import json
from datetime import datetime
from typing import Any

from fleetops.errors import Refusal
from fleetops.progress import with_progress
from fleetops.record import format as fmt
from fleetops.record import indexing, log, sources, sshsig
from fleetops.record.models import Entry, Kind
from fleetops.record.sources import Fetch
from fleetops.record.verify import VerificationError, verify_files
from fleetops.storage import apply_entries


def catch_up_from(location: str) -> None:
    head = log.head()
    with sources.open_source(location) as source:
        fetch = source.log
        later = range(head.seq + 1, _verified_length(fetch, location, head) + 1)
        redactions = _redactions_by_target(fetch, later)
        for seq in with_progress("Catching up", later, len(later)):
            _append(fetch, seq, redactions.get(seq, {}))


def _verified_length(fetch: Fetch, location: str, head: Entry) -> int:
    try:
        copy = verify_files(fetch, remote=sources.is_url(location))
    except VerificationError as error:
        raise Refusal(f"{location} does not verify. {error} Nothing was changed.") from None
    if copy.log != log.log_id():
        raise Refusal(f"{location} is a copy of another site's record. Nothing was changed.")
    shared = Entry.objects.get(seq=min(head.seq, copy.entries))
    if fmt.sha256(_file(fetch, shared.seq, fmt.ENVELOPE)) != shared.digest:
        raise Refusal(f"{location} and the backup differ in entry {shared.seq}. Nothing was changed.")
    return copy.entries


def _redactions_by_target(fetch: Fetch, seqs: range) -> dict[int, dict[str, Any]]:
    """For each redacted entry, the body of its redaction, or of a later one if that is redacted too."""
    redactions: dict[int, dict[str, Any]] = {}
    for seq in reversed(seqs):
        if redacts := json.loads(_file(fetch, seq, fmt.ENVELOPE))["redacts"]:
            body = fetch(fmt.file_name(seq, fmt.BODY))
            redactions[redacts] = json.loads(body) if body else redactions.get(seq, {})
    return redactions


def _append(fetch: Fetch, seq: int, redaction: dict[str, Any]) -> None:
    signed = _file(fetch, seq, fmt.ENVELOPE)
    envelope = json.loads(signed)
    entry = Entry.objects.create(
        seq=seq,
        time=datetime.fromisoformat(envelope["time"]),
        envelope=signed,
        signature=_file(fetch, seq, fmt.SIGNATURE),
        digest=fmt.sha256(signed),
        body_digest=envelope["body"],
    )
    if (content := fetch(fmt.file_name(seq, fmt.BODY))) is None:
        indexing.store_without_body(entry, redaction.get("fleet"))
        if envelope["kind"] in (Kind.DECISION, Kind.CANCELLATION) and redaction.get("terms"):
            apply_entries.apply_redacted_decision(entry, redaction)
        return
    signature = _file(fetch, seq, fmt.AUTHOR_SIGNATURE) if envelope["author_sig"] else b""
    signer = sshsig.signer_of(content, signature, fmt.AUTHOR_NAMESPACE).fingerprint if signature else ""
    indexing.store(entry, content, signature, signer)
    apply_entries.apply(entry, json.loads(content))


def _file(fetch: Fetch, seq: int, ending: str) -> bytes:
    if (content := fetch(name := fmt.file_name(seq, ending))) is None:
        raise Refusal(f"{name} vanished from the copy as it was read. Nothing was changed. Try again.")
    return content
