"""The JSON endpoints that read entries and fleets."""

from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.http import Http404, HttpRequest

from fleetops.access.permissions import Actor
from fleetops.errors import Refusal
from fleetops.record import log
from fleetops.record.format import FORMAT
from fleetops.record.visibility import Reader, VisibleEntry
from fleetops.thread import summaries
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate
from fleetops.thread.pages.current_decision import CurrentDecision, current_decisions
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import FilterForm, Query, page_of
from fleetops.thread.pages.references import references_of

Document = dict[str, Any]


def index(request: HttpRequest, actor: Actor) -> Document:
    head, links = log.head(), Links(settings.PUBLIC_URL)
    return {
        "format": FORMAT,
        "log": log.log_id(),
        "head": {"seq": head.seq, "sha256": head.digest},
        "entries": links.path("api/entries/"),
        "fleets": links.path("api/fleets/"),
        "files": links.verify(),
    }


def entries(request: HttpRequest, actor: Actor) -> Document:
    if not (filters := FilterForm(request.GET)).is_valid():
        raise Refusal(filters.error_message())
    query = filters.query()
    reader = Reader.of(actor)
    page = page_of(reader, replace(query, all=True))

    def url_of(query: Query) -> str:
        parameters = urlencode(replace(query, all=False).parameters)
        return f"{settings.PUBLIC_URL}{request.path}?{parameters}".removesuffix("?")

    shown = [item for item in page.items if isinstance(item, VisibleEntry)]
    return {
        "entries": list(map(serialize_entry, annotate(reader, shown).values())),
        "next": page.older and url_of(page.older),
        "newest": url_of(query.newest),
    }


def entry(request: HttpRequest, actor: Actor, seq: str) -> Document:
    reader = Reader.of(actor)
    if (shown := reader.entry(int(seq))) is None:
        raise Http404(f"There is no entry {seq}.")
    found = references_of(reader, shown)
    return serialize_entry(found.entry) | {
        name: {relation: [each.seq for each in group.entries] for relation, group in groups.items()}
        for name, groups in (("links", found.outgoing), ("backlinks", found.incoming))
    }


def fleets(request: HttpRequest, actor: Actor) -> Document:
    return {"fleets": [_serialize_fleet(each) for each in current_decisions(Reader.of(actor))]}


def fleet(request: HttpRequest, actor: Actor, name: str) -> Document:
    if not (found := current_decisions(Reader.of(actor), name)):
        raise no_such_fleet(name)
    return _serialize_fleet(found[0])


def unknown(request: HttpRequest, actor: Actor) -> Document:
    raise Http404("There is no such endpoint. /api/ lists the endpoints.")


def no_such_fleet(name: str) -> Http404:
    return Http404(f"There is no fleet {name!r}, or it is private and needs an API key.")


def serialize_entry(shown: AnnotatedEntry) -> Document:
    links = Links(settings.PUBLIC_URL)
    return {
        "seq": shown.seq,
        "kind": shown.kind,
        "time": shown.time,
        "sha256": shown.digest,
        "url": links.entry(shown.seq),
        "headline": summaries.headline(shown),
        "public": shown.public,
        "redacted_by": shown.redacted_by,
        "corrected_by": shown.corrected_by,
        "superseded_by": shown.superseded_by,
        "status": shown.status and asdict(shown.status),
        "signed_by": shown.signer or None,
        "body": shown.body or None,
        "files": [links.file(name) for name in shown.files],
    }


def _serialize_fleet(current: CurrentDecision) -> Document:
    opinions = current.decision.opinions
    outcome = current.outcome or (opinions[-1] if opinions else None)
    return {
        "name": current.name,
        "id": current.fleet_id,
        "level": current.level,
        "size": current.size,
        "decision": serialize_entry(current.decision),
        "scheduled": list(map(serialize_entry, current.scheduled)),
        "configuration": serialize_entry(current.configuration),
        "outcome": outcome and serialize_entry(outcome),
        "opinions": list(map(serialize_entry, opinions)),
        "to_come": [
            {"entry": each.decision.seq, "size": each.size, "from": each.begins, "until": each.ends}
            for each in current.upcoming
        ],
    }
