"""Searching the record.

`Body.words` holds each entry's searchable text. That includes its headline, whose wording may change with any
version, so the index notes which version made it, and is brought up to date before each search.
"""

import re
from collections.abc import Iterator

from django.db.models import Q

from fleetops.access.permissions import Reach
from fleetops.fleets.timeline import State
from fleetops.record import log
from fleetops.record.models import Body
from fleetops.record.visibility import Reader, Shown
from fleetops.thread import search_terms, summaries
from fleetops.thread.models import SearchIndex
from fleetops.thread.views.caching import edition

FIELDS = ("title", "text", "verdict", "model", "revision", "engine", "device", "contact", "from", "until")
ENTRY_NUMBER = re.compile(r"(?:entry\s*)?#?\s*([0-9]{1,15})", re.IGNORECASE)
# A feed ends a title with the entry's state, which changes with time and so is not indexed.
STATE_LABELS = re.compile(rf"(?<=\S)(?: \((?:{'|'.join(State)}|corrected)\))+$")
BATCH = 200


def condition(reader: Reader, typed: str) -> Q:
    """On `Body`. An entry that the reader may not read is found only by its number, which is public."""
    update_index()
    found = reader.readable_filter() & Q(redacted_by=None)
    for term in search_terms.of_query(STATE_LABELS.sub("", typed)):
        found &= Q(words__contains=term)
    seq = entry_named(typed)
    return found | Q(entry=seq) if seq else found


def entry_named(typed: str) -> int | None:
    """12, if all that was typed is "12", "#12" or "entry 12"."""
    named = ENTRY_NUMBER.fullmatch(typed)
    return int(named[1]) if named else None


def update_index() -> None:
    """Indexes the new entries, or all of them after an upgrade. If it is cut off, the next call goes on."""
    last_seq = SearchIndex.objects.filter(edition=edition()).values_list("last_seq", flat=True).first() or 0
    everything = Reader(Reach(everywhere=True))
    rows = Body.objects.exclude(content=b"").select_related("entry").order_by("entry_id")
    while batch := list(rows.filter(entry__gt=last_seq)[:BATCH]):
        words = {row: search_terms.to_index("\n".join(_texts(everything.show(row)))) for row in batch}
        last_seq = batch[-1].entry_id
        with log.appending():
            SearchIndex.objects.update_or_create(id=1, defaults={"edition": edition(), "last_seq": last_seq})
            for row in batch:
                if row.words != words[row]:
                    # It may have been redacted since it was read.
                    Body.objects.filter(entry=row.entry_id, redacted_by=None).update(words=words[row])


def _texts(entry: Shown) -> Iterator[str]:
    body = entry.body
    yield f"#{entry.seq}"
    yield f"{entry.time:%Y-%m-%d %H:%M:%S} UTC"
    yield from (summaries.headline(entry), entry.kind, body["author"]["name"], entry.fleet_name)
    if not body["text"]:
        yield summaries.summary(entry)
    prediction = (body.get("prediction") or {}).get("text")
    yield from filter(None, [*map(body.get, FIELDS), *body.get("rejected", []), prediction])
    for size in filter(None, (body.get("size"), body.get("previous_size"))):
        yield from (f"{size[bound]} replicas" for bound in ("floor", "ceiling"))
    for key in filter(None, (body.get("adds"), body.get("retires"))):
        yield from (key["principal"], key["fingerprint"])
