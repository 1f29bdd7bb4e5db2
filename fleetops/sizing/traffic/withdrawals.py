"""Takes an import, or a part of its time, out of a fleet's history."""

from dataclasses import dataclass
from datetime import datetime

from fleetops.access import audit
from fleetops.access.models import Event, Scope
from fleetops.access.permissions import Actor, author_of, require
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.record.text import checked_text
from fleetops.sizing.models import Change, Import
from fleetops.sizing.observed import check_size
from fleetops.sizing.traffic import changes, layers
from fleetops.sizing.traffic.layers import Removal
from fleetops.times import rfc3339


@dataclass(frozen=True)
class Withdrawn:
    source: Import
    since: datetime
    until: datetime
    removal: Removal


def withdraw(
    actor: Actor,
    fleet: Fleet,
    number: int,
    why: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    dry_run: bool = False,
) -> Withdrawn:
    require(actor, Scope.DECIDE, fleet.id)
    reason = checked_text(why, "The reason")
    if (source := fleet.imports.filter(number=number).first()) is None:
        raise Refusal(f"{fleet} has no import {number}. `imports list {fleet}` shows their numbers.")
    if since and until and since >= until:
        raise Refusal("--until must be later than --from.")
    since = max(since or source.began_at, source.began_at)
    until = min(until or source.ended_at, source.ended_at)
    version, removal = changes.version(fleet), _removal_of(source, since, until)
    if dry_run:
        return Withdrawn(source, since, until, removal)
    with changes.locked(fleet):
        if changes.version(fleet) != version:
            removal = _removal_of(source, since, until)
        layers.remove(removal)
        changes.apply(fleet, removal.edit, Change.WITHDRAWAL)
        author = author_of(actor).username
        source.withdrawals.create(author=author, reason=reason, began_at=since, ended_at=until)
        if not source.layers.exists():
            # Its place may have been the mistake, so the same files do not go there again.
            source.places.all().delete()
        period = f"from {rfc3339(since)} until {rfc3339(until)}"
        audit.note(actor, Event.Topic.OPERATION, f"withdrew {source}, {period}: {reason}", fleet.id)
    check_size(fleet)
    return Withdrawn(source, since, until, removal)


def _removal_of(source: Import, since: datetime, until: datetime) -> Removal:
    if not source.layers.exists():
        raise Refusal(f"Import {source.number} of {source.fleet} is already withdrawn.")
    if since < until and (removal := layers.removal_of(source, since, until)).layers:
        return removal
    raise Refusal(
        f"Import {source.number} of {source.fleet} has no traffic in that time. "
        f"It was stored from {rfc3339(source.began_at)} until {rfc3339(source.ended_at)}."
    )
