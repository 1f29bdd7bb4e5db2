"""Writes what a stranger may read, redrawing only the pages that new entries touch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.conf import settings
from django.db.models import Q, QuerySet
from django.template.loader import render_to_string
from django.utils import timezone

from fleetops.fleets.models import Decision
from fleetops.progress import counting
from fleetops.record import files, log, site_key
from fleetops.record.format import HEAD, SIGNERS
from fleetops.record.models import Body, Entry, Kind, Link, Relation
from fleetops.record.visibility import Reader
from fleetops.thread import feeds
from fleetops.thread.export.folder import lock_folder
from fleetops.thread.export.layout import ARCHIVE_PAGE_LENGTH, Archive, RelativeLinks, fleet_folder
from fleetops.thread.export.signing import SignedPages, previous_export
from fleetops.thread.pages import contexts
from fleetops.thread.pages.listing import Page, Query, page_of

ANONYMOUS = Reader()
STATIC_FILES = ("style.css", "icon.svg")
BATCH = 200


@dataclass(frozen=True)
class ExportResult:
    entries: int
    head: str
    written: int
    removed: int


def export(path: Path, *, everything: bool = False) -> ExportResult:
    with lock_folder(path) as folder:
        head, key = _head_and_key()
        folder.claim()
        since, hashes = (0, {}) if everything else previous_export(folder, key)
        # Again if entries arrived meanwhile, so that no page links past the head or shows redacted text.
        while True:
            _write(signed := SignedPages(folder, head, key, hashes), since)
            if log.head() == head:
                signed.finish()
                return ExportResult(head.seq, head.digest, folder.written, folder.removed)
            since, (head, key) = head.seq, _head_and_key()


def _head_and_key() -> tuple[Entry, Ed25519PrivateKey]:
    with log.appending():
        return log.head(), site_key.current()


def _write(signed: SignedPages, since: int) -> None:
    head, new = signed.head, Body.objects.filter(entry__gt=since)
    # These change what any number of other pages may show.
    if new.filter(kind__in=[Kind.REDACTION, Kind.RELEASE, Kind.RESTORE]).exists() or any(
        "level" in each.entry.content.get("changed", ())
        for each in new.filter(kind=Kind.CONFIGURATION).select_related("entry")
    ):
        since = 0
        signed.hashes.clear()
    touched = _touched_since(since) if since else set()
    rows = ANONYMOUS.listed().filter(entry__lte=head.seq).reverse()
    _write_log(signed, rows, since)
    for seq in touched:
        _write_entry(signed, rows.get(entry=seq))
    for row in counting("Drawing", _in_batches(rows, since), head.seq - since):
        _write_entry(signed, row)
    for name in ["", *contexts.fleet_names(ANONYMOUS)]:
        for archive in (Archive(name, all=True), Archive(name, all=False)):
            _write_archive(signed, archive, since, touched)
        _write_front(signed, name)
    _write_page(signed, "log/index.html", "thread/verify.html", contexts.verify_context(ANONYMOUS))
    signed.put("llms.txt", feeds.llms_txt(RelativeLinks(".")))
    signed.put("verify.sh", files.VERIFY_SCRIPT.read_bytes())
    (signed.folder.path / "verify.sh").chmod(0o755)
    for name in STATIC_FILES:
        signed.put(f"static/{name}", (settings.ASSETS / "static" / name).read_bytes())
    if not since:
        signed.remove_obsolete()


def _write_log(signed: SignedPages, rows: QuerySet[Body], since: int) -> None:
    """Adds, moves HEAD, and only then deletes, so that the folder verifies while it is being updated."""
    folder, head = signed.folder, signed.head
    for row in counting("Copying", _in_batches(rows, since), head.seq - since):
        for name, content in files.entry_files(ANONYMOUS, row).items():
            if content or not row.redacted_by_id:
                folder.put(f"log/{name}", content)
    folder.put(f"log/{SIGNERS}", files.signers_file(head))
    if folder.read(f"log/{HEAD}") != files.head_file(head):
        folder.put(f"log/{HEAD}", files.head_file(head))
        signed.mark_as_updating()
    for row in _in_batches(rows.filter(redacted_by__gt=since, redacted_by__lte=head.seq), 0):
        for name, content in files.entry_files(ANONYMOUS, row).items():
            folder.put(f"log/{name}", content)


def _touched_since(since: int) -> set[int]:
    """Older entries whose pages may have changed: by a backlink, or by what became of one that they quote."""
    new = Link.objects.filter(source__gt=since)
    amended = new.filter(relation__in=[Relation.CORRECTS, Relation.SUPERSEDES])
    changed = {*amended.values_list("target", flat=True), *_decisions_changed_since(since)}
    quoting = Link.objects.filter(Q(source__in=changed) | Q(target__in=changed)).values_list(
        "source", "target"
    )
    touched = {*new.values_list("target", flat=True), *changed, *chain.from_iterable(quoting)}
    return {seq for seq in touched if seq <= since}


def _decisions_changed_since(since: int) -> set[int]:
    """Those whose state may have changed, by a new entry or by the clock."""
    time, now = Entry.objects.get(seq=since).time, timezone.now()
    new = Body.objects.filter(entry__gt=since, kind__in=[Kind.DECISION, Kind.CANCELLATION])
    turns = Decision.objects.filter(
        Q(begins_at__range=(time, now)) | Q(ends_at__range=(time, now)), timed=True
    )
    fleet_ids = {*new.values_list("fleet_id", flat=True), *turns.values_list("fleet", flat=True)}
    timelines = Decision.objects.timelines(fleet_ids, time - timedelta(seconds=1)).values()
    cancelled = Decision.objects.filter(cancelled_by__gt=since).values_list("entry_id", flat=True)
    return {*cancelled, *(each.entry_id for timeline in timelines for each in timeline.decisions)}


def _in_batches(rows: QuerySet[Body], after: int) -> Iterator[Body]:
    """Not one long query, which would keep SQLite from trimming its write-ahead log."""
    while batch := list(rows.filter(entry__gt=after)[:BATCH]):
        yield from batch
        after = batch[-1].entry_id


def _write_entry(signed: SignedPages, row: Body) -> None:
    context = contexts.entry_context(ANONYMOUS, ANONYMOUS.show(row))
    _write_page(signed, f"entries/{row.entry_id}/index.html", "thread/entry.html", context)


def _write_archive(signed: SignedPages, archive: Archive, since: int, touched: set[int]) -> None:
    seqs, total = archive.rows().values_list("entry_id", flat=True), archive.rows().count()
    last = -(-total // ARCHIVE_PAGE_LENGTH)
    # The page that was last gains entries, or a link to a newer one.
    first_new = max(1, -(-seqs.filter(entry__lte=since).count() // ARCHIVE_PAGE_LENGTH))
    after = 0
    for number in counting("Listing", range(1, last + 1), last, "pages"):
        held = list(seqs.filter(entry__gt=after)[:ARCHIVE_PAGE_LENGTH])
        after = held[-1]
        if number >= first_new or touched.intersection(held):
            entries = ANONYMOUS.entries(held)
            page = Page([entries[seq] for seq in reversed(held)], None)
            context = contexts.list_context(ANONYMOUS, replace(archive.query, before=after + 1), page)
            context["older_file"] = archive.file(number - 1) if number > 1 else None
            context["newer_file"] = archive.file(number + 1) if number < last else None
            _write_page(signed, archive.file(number), "thread/list.html", context)


def _write_front(signed: SignedPages, fleet_name: str) -> None:
    query, prefix = Query(fleet=fleet_name), f"{fleet_folder(fleet_name)}/" if fleet_name else ""
    context = contexts.list_context(ANONYMOUS, query, page_of(ANONYMOUS, query))
    _write_page(signed, f"{prefix}index.html", "thread/list.html", context)
    signed.put(f"{prefix}feed.atom", feeds.feed(RelativeLinks.for_file(f"{prefix}feed.atom"), fleet_name))


def _write_page(signed: SignedPages, name: str, template: str, context: dict[str, Any]) -> None:
    signed.put(name, render_to_string(template, context | {"links": RelativeLinks.for_file(name)}).encode())
