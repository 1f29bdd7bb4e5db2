"""Writes the export: what an anonymous reader may read. It renders only the pages that new entries affect."""

import math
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
from fleetops.record import files, log, site_key
from fleetops.record.format import HEAD, SIGNERS, sha256
from fleetops.record.models import Body, Entry, Kind, Link, Relation
from fleetops.record.visibility import Reader
from fleetops.terminal import with_progress
from fleetops.thread import feeds
from fleetops.thread.export.folder import SignedPages, lock_folder, previous_export
from fleetops.thread.pages import contexts
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import Page, Query, matching, non_routine, page_of

ANONYMOUS = Reader()
STATIC_FILES = ("style.css", "icon.svg")
BATCH = 200
ARCHIVE_PAGE_LENGTH = 40


def fleet_folder(name: str) -> str:
    """A folder name that is safe on file systems that ignore case, or forbid a colon or a final dot."""
    plain = name.lower().replace(":", "-").rstrip(".")
    return f"fleets/{name}" if plain == name else f"fleets/{plain}~{sha256(name.encode())[:8]}"


@dataclass(frozen=True)
class Archive:
    """A paged list of entries. Pages are numbered from the oldest entry, so a full page never shifts."""

    fleet: str
    all: bool

    @property
    def query(self) -> Query:
        return Query(fleet=self.fleet, all=self.all)

    def rows(self) -> QuerySet[Body]:
        return (matching if self.all else non_routine)(Reader(), self.query).reverse()

    def file(self, number: int) -> str:
        folder = fleet_folder(self.fleet) if self.fleet else "archive"
        return f"{folder}/{'all' if self.all else 'written'}-{number}.html"


@dataclass(frozen=True)
class RelativeLinks(Links):
    live = False

    @classmethod
    def for_file(cls, name: str) -> "RelativeLinks":
        return cls("/".join([".."] * name.count("/")) or ".")

    def fleet(self, name: str) -> str:
        return self._page(f"{fleet_folder(name)}/")

    def listing(self, query: Query) -> str:
        archive = Archive(query.fleet, query.all)
        earlier = archive.rows().filter(entry__lt=query.before) if query.before else archive.rows()
        number = (earlier.count() - 1) // ARCHIVE_PAGE_LENGTH + 1
        return f"{self.path(archive.file(number))}#entry-{earlier.values_list('entry_id', flat=True).last()}"

    def feed(self, fleet_name: str = "") -> str:
        return self.path(f"{fleet_folder(fleet_name)}/feed.atom" if fleet_name else "feed.atom")

    def static(self, name: str) -> str:
        return self.path(f"static/{name}")

    def _page(self, path: str, **parameters: object) -> str:
        return self.path(f"{path}index.html")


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
        # Repeat if entries arrived meanwhile, so that no page links past the head or shows redacted text.
        while True:
            _write(pages := SignedPages(folder, head, key, hashes), since)
            if log.head() == head:
                pages.finish()
                return ExportResult(head.seq, head.digest, folder.written, folder.removed)
            since, (head, key) = head.seq, _head_and_key()


def _head_and_key() -> tuple[Entry, Ed25519PrivateKey]:
    with log.appending():
        return log.head(), site_key.current()


def _write(pages: SignedPages, since: int) -> None:
    head, new = pages.head, Body.objects.filter(entry__gt=since)
    # These entries can change what any other page may show, so render everything.
    if new.filter(kind__in=[Kind.REDACTION, Kind.RELEASE, Kind.RESTORE]).exists() or any(
        "level" in each.entry.content.get("changed", ())
        for each in new.filter(kind=Kind.CONFIGURATION).select_related("entry")
    ):
        since = 0
        pages.hashes.clear()
    touched = _touched_since(since) if since else set()
    rows = ANONYMOUS.listed().filter(entry__lte=head.seq).reverse()
    _write_log(pages, rows, since)
    for seq in touched:
        _write_entry(pages, rows.get(entry=seq))
    for row in with_progress("Rendering", _in_batches(rows, since), head.seq - since):
        _write_entry(pages, row)
    for name in ["", *contexts.fleet_names(ANONYMOUS)]:
        for archive in (Archive(name, all=True), Archive(name, all=False)):
            _write_archive(pages, archive, since, touched)
        _write_front(pages, name)
    _write_page(pages, "log/index.html", "thread/verify.html", contexts.verify_context(ANONYMOUS))
    pages.put("llms.txt", feeds.llms_txt(RelativeLinks(".")))
    pages.put("verify.sh", files.VERIFY_SCRIPT.read_bytes())
    (pages.folder.path / "verify.sh").chmod(0o755)
    for name in STATIC_FILES:
        pages.put(f"static/{name}", (settings.ASSETS / "static" / name).read_bytes())
    if not since:
        pages.remove_obsolete()


def _write_log(pages: SignedPages, rows: QuerySet[Body], since: int) -> None:
    """Adds files, then moves HEAD, then deletes files, so that the folder verifies during an update."""
    folder, head = pages.folder, pages.head
    for row in with_progress("Copying", _in_batches(rows, since), head.seq - since):
        for name, content in files.entry_files(ANONYMOUS, row).items():
            if content or not row.redacted_by_id:
                folder.put(f"log/{name}", content)
    folder.put(f"log/{SIGNERS}", files.signers_file(head))
    if folder.read(f"log/{HEAD}") != files.head_file(head):
        folder.put(f"log/{HEAD}", files.head_file(head))
        pages.mark_as_updating()
    for row in _in_batches(rows.filter(redacted_by__gt=since, redacted_by__lte=head.seq), 0):
        for name, content in files.entry_files(ANONYMOUS, row).items():
            folder.put(f"log/{name}", content)


def _touched_since(since: int) -> set[int]:
    """The older entries whose pages may have changed, by a backlink or a change to an entry they quote."""
    new = Link.objects.filter(source__gt=since)
    amended = new.filter(relation__in=[Relation.CORRECTS, Relation.SUPERSEDES])
    changed = {*amended.values_list("target", flat=True), *_decisions_changed_since(since)}
    quoting = Link.objects.filter(Q(source__in=changed) | Q(target__in=changed))
    quoted = chain.from_iterable(quoting.values_list("source", "target"))
    touched = {*new.values_list("target", flat=True), *changed, *quoted}
    return {seq for seq in touched if seq <= since}


def _decisions_changed_since(since: int) -> set[int]:
    """The decisions whose state may have changed, through a new entry or the passing of time."""
    time, now = Entry.objects.get(seq=since).time, timezone.now()
    new = Body.objects.filter(entry__gt=since, kind__in=[Kind.DECISION, Kind.CANCELLATION])
    in_period = Q(begins_at__range=(time, now)) | Q(ends_at__range=(time, now))
    timed_changes = Decision.objects.filter(in_period, timed=True)
    fleet_ids = {*new.values_list("fleet_id", flat=True), *timed_changes.values_list("fleet", flat=True)}
    timelines = Decision.objects.timelines(fleet_ids, time - timedelta(seconds=1)).values()
    cancelled = Decision.objects.filter(cancelled_by__gt=since).values_list("entry_id", flat=True)
    return {*cancelled, *(each.entry_id for timeline in timelines for each in timeline.decisions)}


def _in_batches(rows: QuerySet[Body], after: int) -> Iterator[Body]:
    """Iterates in batches. One long query would keep SQLite from trimming its write-ahead log."""
    while batch := list(rows.filter(entry__gt=after)[:BATCH]):
        yield from batch
        after = batch[-1].entry_id


def _write_entry(pages: SignedPages, row: Body) -> None:
    context = contexts.entry_context(ANONYMOUS, ANONYMOUS.show(row))
    _write_page(pages, f"entries/{row.entry_id}/index.html", "thread/entry.html", context)


def _write_archive(pages: SignedPages, archive: Archive, since: int, touched: set[int]) -> None:
    seqs, total = archive.rows().values_list("entry_id", flat=True), archive.rows().count()
    last = math.ceil(total / ARCHIVE_PAGE_LENGTH)
    # The previous last page gains entries, or a link to a newer page.
    first_new = max(1, math.ceil(seqs.filter(entry__lte=since).count() / ARCHIVE_PAGE_LENGTH))
    after = 0
    for number in with_progress("Listing", range(1, last + 1), last, "pages"):
        page_seqs = list(seqs.filter(entry__gt=after)[:ARCHIVE_PAGE_LENGTH])
        after = page_seqs[-1]
        if number >= first_new or touched.intersection(page_seqs):
            entries = ANONYMOUS.entries(page_seqs)
            page = Page([entries[seq] for seq in reversed(page_seqs)], None)
            context = contexts.list_context(ANONYMOUS, replace(archive.query, before=after + 1), page)
            context["older_file"] = archive.file(number - 1) if number > 1 else None
            context["newer_file"] = archive.file(number + 1) if number < last else None
            _write_page(pages, archive.file(number), "thread/list.html", context)


def _write_front(pages: SignedPages, fleet_name: str) -> None:
    query, prefix = Query(fleet=fleet_name), f"{fleet_folder(fleet_name)}/" if fleet_name else ""
    context = contexts.list_context(ANONYMOUS, query, page_of(ANONYMOUS, query))
    _write_page(pages, f"{prefix}index.html", "thread/list.html", context)
    pages.put(f"{prefix}feed.atom", feeds.feed(RelativeLinks.for_file(f"{prefix}feed.atom"), fleet_name))


def _write_page(pages: SignedPages, name: str, template: str, context: dict[str, Any]) -> None:
    pages.put(name, render_to_string(template, context | {"links": RelativeLinks.for_file(name)}).encode())
