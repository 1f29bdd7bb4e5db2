"""Atom feeds and llms.txt. They hold what a stranger may read, whoever asks."""

from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlencode

from django.template.loader import render_to_string
from django.utils.feedgenerator import Atom1Feed
from django.utils.html import format_html

from fleetops.record import log
from fleetops.record.reading import Reader
from fleetops.record.text import NOT_TEXT
from fleetops.thread import wording
from fleetops.thread.links import Links
from fleetops.thread.listing import Query, matching
from fleetops.thread.standing import standings

WRITTEN, ROUTINE = 30, 10
NAMESPACE = "urn:fleetops:record:1"
UNFILTERED = Query()


class Feed(Atom1Feed):
    """It carries the head, so that every subscriber is a witness."""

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
        rows = list(readable[: WRITTEN + ROUTINE])
    else:
        rows = [*readable.filter(routine=False)[:WRITTEN], *readable.filter(routine=True)[:ROUTINE]]
    asked = replace(query, fleet="").parameters
    title = f"The operating record of {fleet_name}" if fleet_name else "The operating record"
    guid = f"{NAMESPACE}:{quote(log.log_id(), safe=':')}:{fleet_name}"
    link = links.fleet(fleet_name) if fleet_name else links.thread()
    if asked:
        title += f" ({', '.join(f'{name}: {value}' for name, value in asked.items())})"
        guid, link = f"{guid}:{quote(urlencode(asked), safe='=')}", links.listing(query)
    atom = Feed(
        # A filter may hold characters that XML may not.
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
    for row in sorted(rows, key=lambda row: -row.entry_id):
        entry = reader.show(row)
        atom.add_item(
            title=wording.headline(entry),
            link=links.entry(entry.seq),
            description=format_html(
                "<p>{}</p><p>Entry {}, SHA-256 {}</p>", wording.summary(entry), entry.seq, entry.digest
            ),
            author_name=wording.author(entry.body) if entry.body else "the site",
            pubdate=entry.time,
            # So that feed readers replace the text that they have.
            updateddate=row.redacted_by.time if row.redacted_by else entry.time,
            unique_id=f"{NAMESPACE}:{entry.digest}",
            categories=[entry.kind],
        )
    return atom.writeString("utf-8").encode()


def llms_txt(links: Links) -> bytes:
    context = {"links": links, "in_force": standings(Reader()), "head": log.head()}
    return render_to_string("thread/llms.txt", context).encode()
