"""Decides who may read which entries. Pages, feeds, search, JSON, files and exports all use `Reader`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.access.permissions import Actor, FleetScope, permitted_fleets
from fleetops.record.format import AUTHOR_SIGNATURE, BODY, ENVELOPE, SIGNATURE, file_name
from fleetops.record.log import Draft
from fleetops.record.models import Body, Link, is_routine

# `infer` is left out: permission to call a model is not permission to read how it is run.
READING_SCOPES = (Scope.REPLY, Scope.DECIDE, Scope.METRICS, Scope.OPERATE)


@dataclass(frozen=True)
class VisibleEntry:
    """The parts of an entry that one reader may see. Templates get entries only in this form."""

    seq: int
    kind: str
    time: datetime
    digest: str
    public: bool
    # Empty if it is redacted, or withheld from this reader.
    body: dict[str, Any]
    fleet_name: str = ""
    signer: str = ""
    redacted_by: int | None = None

    @property
    def minor(self) -> bool:
        return is_routine(self.kind, self.body) or not self.body

    @property
    def files(self) -> list[str]:
        present = {ENVELOPE: True, SIGNATURE: True, BODY: self.body, AUTHOR_SIGNATURE: self.signer}
        return [file_name(self.seq, suffix) for suffix, exists in present.items() if exists]


def visible_draft(draft: Draft) -> VisibleEntry:
    """A draft as its author previews it, before it has a number."""
    fleet_name = (draft.body["fleet"] or {}).get("name", "")
    return VisibleEntry(0, draft.body["kind"], timezone.now(), "", not draft.withheld, draft.body, fleet_name)


@dataclass(frozen=True)
class Reader:
    """Queries the record as one reader. `Reader()` is an anonymous reader."""

    # The fleets whose withheld entries this reader may read.
    granted: FleetScope = field(default_factory=FleetScope)

    @classmethod
    def of(cls, actor: Actor) -> "Reader":
        scopes = [permitted_fleets(actor, scope) for scope in READING_SCOPES]
        fleet_ids = frozenset().union(*(each.fleet_ids for each in scopes))
        return cls(FleetScope(any(each.everywhere for each in scopes), fleet_ids))

    def listed(self) -> QuerySet[Body]:
        """Every entry, newest first. Filter it only by number, time and kind, which are always public."""
        return Body.objects.select_related("entry").defer("words").order_by("-entry_id")

    def readable(self) -> QuerySet[Body]:
        return self.listed().filter(self.readable_filter())

    def links(self) -> QuerySet[Link]:
        """The links whose source the reader may read, since a link is part of its source's body."""
        return Link.objects.filter(self.readable_filter("source__"))

    def may_read(self, body: Body) -> bool:
        return body.public or body.fleet_id in self.granted

    def show(self, row: Body) -> VisibleEntry:
        readable = self.may_read(row)
        return VisibleEntry(
            seq=row.entry_id,
            kind=row.kind,
            time=row.entry.time,
            digest=row.entry.digest,
            public=row.public,
            body=json.loads(bytes(row.content)) if readable and row.content else {},
            fleet_name=row.fleet_name if readable else "",
            signer=row.signer if readable else "",
            redacted_by=row.redacted_by_id,
        )

    def entry(self, seq: int) -> VisibleEntry | None:
        row = self.listed().filter(entry__seq=seq).first()
        return self.show(row) if row else None

    def entries(self, seqs: Iterable[int]) -> dict[int, VisibleEntry]:
        return {row.entry_id: self.show(row) for row in self.listed().filter(entry__in=seqs)}

    def readable_filter(self, path: str = "") -> Q:
        public = Q(**{f"{path}public": True})
        if self.granted.everywhere:
            return Q()
        return public | Q(**{f"{path}fleet_id__in": self.granted.fleet_ids}) if self.granted else public
