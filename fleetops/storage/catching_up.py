"""Taking the entries that came after a backup from an export or a mirror."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from fleetops.access.models import User
from fleetops.errors import Refusal
from fleetops.fleets.configuration import log_configuration, published
from fleetops.fleets.models import Fleet
from fleetops.progress import counting
from fleetops.record import format as fmt
from fleetops.record import indexing, log, sources, sshsig
from fleetops.record.figures import Level
from fleetops.record.models import Body, Entry, Kind
from fleetops.record.sources import Fetch
from fleetops.record.verify import Invalid, verify_files
from fleetops.storage import effects


@dataclass
class CaughtUp:
    head: int | None = None
    # Withheld entries, whose bodies no copy has.
    unrecovered: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Those that run something else than the record now says, since it does not hold a fleet's source.
    outdated: list[Fleet] = field(default_factory=list)

    def restate_configurations(self) -> None:
        for fleet in self.outdated:
            stated = fleet.configuration.content
            why = "The backup that was restored did not have what this fleet ran."
            log_configuration(fleet, None, why, {name: stated.get(name) for name in published(fleet)})


def catch_up_from(location: str) -> CaughtUp:
    since = log.head()
    with sources.opened(location) as fetch:
        if (head := _checked_head(fetch, location, since)) <= since.seq:
            return CaughtUp(warnings=[f"{location} has no entry that the backup lacks."])
        later = range(since.seq + 1, head + 1)
        # A redacted entry is known only by what its redaction restates.
        restated = dict(_redactions(fetch, later))
        for seq in counting("Catching up", later, len(later)):
            _take(fetch, seq, restated.get(seq, {}))
    return _account(Body.objects.filter(entry__gt=since.seq).order_by("entry_id"), head)


def _checked_head(fetch: Fetch, location: str, since: Entry) -> int:
    try:
        copy = verify_files(fetch, remote=sources.is_url(location))
    except Invalid as fault:
        raise Refusal(f"{location} does not verify. {fault} Nothing was changed.") from None
    if copy.log != log.log_id():
        raise Refusal(f"{location} is a copy of another site's record. Nothing was changed.")
    shared = Entry.objects.get(seq=min(since.seq, copy.entries))
    if fmt.sha256(_file(fetch, shared.seq, fmt.ENVELOPE)) != shared.digest:
        raise Refusal(f"{location} and the backup differ in entry {shared.seq}. Nothing was changed.")
    return copy.entries


def _redactions(fetch: Fetch, seqs: range) -> Iterator[tuple[int, dict[str, Any]]]:
    for seq in seqs:
        if redacts := json.loads(_file(fetch, seq, fmt.ENVELOPE))["redacts"]:
            yield redacts, json.loads(fetch(fmt.file_name(seq, fmt.BODY)) or b"{}")


def _take(fetch: Fetch, seq: int, redaction: dict[str, Any]) -> None:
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
    if envelope["kind"] not in Kind.values:
        raise Refusal(f"Entry {seq} is from a newer fleetops. Nothing was changed. Upgrade fleetops.")
    if (content := fetch(fmt.file_name(seq, fmt.BODY))) is None:
        indexing.store_without_body(entry, redaction.get("fleet"))
        effects.of_redacted(entry, redaction)
        return
    signature = _file(fetch, seq, fmt.AUTHOR_SIGNATURE) if envelope["author_sig"] else b""
    signer = sshsig.signer_of(content, signature, fmt.AUTHOR_NAMESPACE).fingerprint if signature else ""
    indexing.store(entry, content, signature, signer)
    effects.of(entry, json.loads(content))


def _file(fetch: Fetch, seq: int, ending: str) -> bytes:
    if (content := fetch(name := fmt.file_name(seq, ending))) is None:
        raise Refusal(f"The copy has just lost {name}. Nothing was changed. Try again.")
    return content


def _account(later: QuerySet[Body], head: int) -> CaughtUp:
    absent = later.filter(content=b"")
    lost = dict(absent.filter(redacted_by=None).values_list("entry_id", "kind"))
    warnings = [
        f"Entry {seq} is a withheld {kind}, and its body could not be recovered."
        for seq, kind in lost.items()
    ]
    if Kind.DECISION in lost.values():
        warnings.append("A private fleet has the size of its last decision that is here. Decide again.")
    if Kind.CONFIGURATION in lost.values() and (public := Fleet.objects.live().exclude(level=Level.PRIVATE)):
        names = ", ".join(map(str, public))
        warnings.append(f"If one of these fleets had gone private, set that before the site starts: {names}.")
    for seq in absent.filter(kind=Kind.DECISION).exclude(redacted_by=None).values_list("entry_id", flat=True):
        warnings.append(
            f"Decision {seq} is redacted: any --from or --until of it is lost, and a withheld size too."
        )
    authors = set(later.values_list("author", flat=True).distinct()) - {"", fmt.SITE}
    if gone := authors - set(User.objects.values_list("username", flat=True)):
        warnings.append(
            f"These authors were added after the backup. Add them again: {', '.join(sorted(gone))}."
        )
    for fleet in effects.settle_fleets_without_a_size():
        warnings.append(f"No decision of {fleet} could be recovered, so it counts as removed. Add it again.")
    configured = later.filter(kind=Kind.CONFIGURATION)
    fleets = Fleet.objects.live().filter(id__in=configured.values("fleet_id"))
    outdated = [fleet for fleet in fleets if effects.differs_from_its_entry(fleet)]
    for fleet in fleets:
        if fleet in outdated or any(map(effects.changes_source, configured.filter(fleet_id=fleet.id))):
            state = "is only observed" if fleet.observed else "runs what it ran at the backup"
            warnings.append(f"{fleet} {state}. Give it its --model, --command or --url with `fleet set`.")
    return CaughtUp(head, list(lost), warnings, outdated)
