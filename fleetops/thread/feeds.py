"""Atom feeds and llms.txt. They contain only what is public, whoever asks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlencode

from django.template.loader import render_to_string
from django.utils.feedgenerator import Atom1Feed
from django.utils.html import format_html

from fleetops.fleets.timeline import DecisionState
from fleetops.record import log
from fleetops.record.models import Entry
from fleetops.record.text import NOT_TEXT
from fleetops.record.visibility import Reader
from fleetops.thread import summaries
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate
from fleetops.thread.pages.current_decision import current_decisions
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import Query, matching

MAX_WRITTEN, MAX_ROUTINE = 30, 10
NAMESPACE = "urn:fleetops:record:1"
UNFILTERED = Query()


class Feed(Atom1Feed):
    """An Atom feed that includes the record's head, so that any subscriber can later detect a rewrite."""

    def root_attributes(self) -> dict[Any, Any]:
        return {**super().root_attributes(), "xmlns:fleetops": NAMESPACE}

    def add_root_elements(self, handler: Any) -> None:
        super().add_root_elements(handler)
        handler.addQuickElement("fleetops:head", self.feed["head"])

    def latest_post_date(self) -> Any:
        return self.feed["updated"]


def feed(links: Links, fleet_name: str = "", filters: Query = UNFILTERED) -> bytes:
    reader, query, head = Reader(), replace(filters, fleet=fleet_name), log.head()
    readable = matching(reader, query) & reader.readable()
    if query.filtered or query.all:
        rows = list(readable[: MAX_WRITTEN + MAX_ROUTINE])
    else:
        rows = [*readable.filter(routine=False)[:MAX_WRITTEN], *readable.filter(routine=True)[:MAX_ROUTINE]]
    parameters = replace(query, fleet="").parameters
    title = f"The operating record of {fleet_name}" if fleet_name else "The operating record"
    guid = f"{NAMESPACE}:{quote(log.log_id(), safe=':')}:{fleet_name}"
    link = links.fleet(fleet_name) if fleet_name else links.thread()
    if parameters:
        title += f" ({', '.join(f'{name}: {value}' for name, value in parameters.items())})"
        guid, link = f"{guid}:{quote(urlencode(parameters), safe='=')}", links.listing(query)
    atom = Feed(
        # A filter may contain characters that XML forbids.
        title=NOT_TEXT.sub(" ", title),
        link=link,
        description="",
        subtitle=f"The record's head is {head.seq} {head.digest}",
        feed_url=links.feed_of(query),
        # Neither this nor an entry's id changes when the site moves.
        feed_guid=guid,
        head=f"{head.seq} {head.digest}",
        updated=head.time,
    )
    entries = annotate(reader, map(reader.show, rows))
    later = Entry.objects.filter(seq__in=[seq for each in entries.values() for seq in _changed_by(each)])
    times = dict(later.values_list("seq", "time"))
    for entry in sorted(entries.values(), key=lambda each: -each.seq):
        changes = [times[seq] for seq in _changed_by(entry)]
        if entry.status and entry.status.at and entry.status.state != DecisionState.SCHEDULED:
            changes.append(entry.status.at)
        atom.add_item(
            title=" ".join([summaries.headline(entry), *(f"({each})" for each in _labels(entry))]),
            link=links.entry(entry.seq),
            description=format_html(
                "<p>{}</p><p>{}Entry {}, SHA-256 {}</p>",
                summaries.summary(entry),
                "".join(f"{each}. " for each in _notices(entry)),
                entry.seq,
                entry.digest,
            ),
            author_name=summaries.author(entry.body) if entry.body else "the site",
            pubdate=entry.time,
            # A later date makes feed readers replace their copy.
            updateddate=max([entry.time, *changes]),
            unique_id=f"{NAMESPACE}:{entry.digest}",
            categories=[entry.kind],
        )
    return atom.writeString("utf-8").encode()


def _changed_by(entry: AnnotatedEntry) -> list[int]:
    later = [entry.redacted_by, entry.corrected_by, entry.superseded_by, entry.status and entry.status.by]
    return [seq for seq in later if seq]


def _labels(entry: AnnotatedEntry) -> list[str]:
    """The states to append to an entry's title, for readers who see only titles."""
    labels = {"corrected": entry.corrected_by, "superseded": entry.superseded_by}
    state = [entry.status.state] if entry.status and entry.status.state != DecisionState.IN_FORCE else []
    return [*state, *(label for label, seq in labels.items() if seq)]


def _notices(entry: AnnotatedEntry) -> Iterator[str]:
    if entry.status:
        yield summaries.status(entry.status)
    if entry.corrected_by:
        yield f"Corrected in entry {entry.corrected_by}"
    if entry.superseded_by:
        yield f"Superseded by entry {entry.superseded_by}"


def llms_txt(links: Links) -> bytes:
    context = {"links": links, "current_decisions": current_decisions(Reader()), "head": log.head()}
    return render_to_string("thread/llms.txt", context).encode()
