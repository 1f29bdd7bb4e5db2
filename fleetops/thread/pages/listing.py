"""Filters and pages lists of entries. Paging is by entry number, so pages do not shift as entries arrive."""

from dataclasses import asdict, dataclass, replace
from datetime import UTC, date, datetime, time
from typing import Any

from django import forms
from django.db.models import Q, QuerySet

from fleetops.record.format import SITE
from fleetops.record.models import Body, Kind, Link
from fleetops.record.visibility import Reader, VisibleEntry
from fleetops.thread import search
from fleetops.thread.summaries import kind_name

PAGE_LENGTH = 20
# In a run of routine entries, this many of the newest are shown, and the rest are collapsed into a link.
SHOWN_PER_RUN = 2
MAX_SEQ = 10**15
# Longer than any headline.
MAX_SEARCH_LENGTH = 300
KIND_CHOICES = [(kind, kind_name(kind)) for kind in Kind.values]


@dataclass(frozen=True)
class Query:
    fleet: str = ""
    kind: str = ""
    author: str = ""
    q: str = ""
    # The first and the last day, in UTC.
    since: date | None = None
    until: date | None = None
    # Only entries that refer to this one.
    about: int | None = None
    before: int | None = None
    all: bool = False

    @property
    def filtered(self) -> bool:
        return bool(self.kind or self.author or self.q or self.since or self.until or self.about)

    @property
    def newest(self) -> "Query":
        """The same query's first page."""
        return replace(self, before=None)

    @property
    def parameters(self) -> dict[str, object]:
        """The filters that are set, for a query string."""
        return {name: 1 if value is True else value for name, value in asdict(self).items() if value}


@dataclass(frozen=True)
class Fold:
    """A link that stands for collapsed entries."""

    query: Query


@dataclass(frozen=True)
class Page:
    items: list[VisibleEntry | Fold]
    older: Query | None


def matching(reader: Reader, query: Query) -> QuerySet[Body]:
    # A match reveals something of the body, unless the filter is only on the number, time or kind.
    rows = reader.readable() if query.fleet or query.author or query.about else reader.listed()
    if query.fleet:
        rows = rows.filter(fleet_name=query.fleet)
    if query.kind:
        rows = rows.filter(kind=query.kind)
    if query.author:
        rows = rows.filter(_author_filter(query.author))
    if query.q:
        rows = rows.filter(search.condition(reader, query.q))
    if query.since:
        rows = rows.filter(entry__time__gte=datetime.combine(query.since, time.min, UTC))
    if query.until:
        rows = rows.filter(entry__time__lte=datetime.combine(query.until, time.max, UTC))
    if query.about:
        rows = rows.filter(entry__in=Link.objects.filter(target=query.about).values("source"))
    return rows.filter(entry__lt=query.before) if query.before else rows


def _author_filter(author: str) -> Q:
    """Matches the beginning of a name, or of a byline such as "maria (a person)" or "the site"."""
    typed = author.lower().partition(" (")[0]
    named = Q(author__startswith=typed) & ~Q(author="")
    return named | Q(author=SITE) if f"the {SITE}".startswith(typed) else named


def non_routine(reader: Reader, query: Query) -> QuerySet[Body]:
    """The matching entries that are never collapsed."""
    return matching(reader, query).filter(routine=False) & reader.readable()


def page_of(reader: Reader, query: Query) -> Page:
    folded = not (query.all or query.filtered)
    matches, found = (non_routine if folded else matching)(reader, query), []
    if seq := search.entry_named(query.q):
        # Put it first, or entries that only mention its number would bury it.
        found = [] if query.before else list(matches.filter(entry=seq))
        matches = matches.exclude(entry=seq)
    found += matches[: PAGE_LENGTH + 1]
    rows, more = found[:PAGE_LENGTH], len(found) > PAGE_LENGTH
    items: list[VisibleEntry | Fold] = []
    above = query.before
    for row in rows:
        if folded:
            items += _routine_run(reader, replace(query, before=above), row.entry_id)
        items.append(reader.show(row))
        above = row.entry_id
    if folded and not more:
        items += _routine_run(reader, replace(query, before=above), 0)
    return Page(items, replace(query, before=above) if more else None)


def _routine_run(reader: Reader, query: Query, below: int) -> list[VisibleEntry | Fold]:
    if query.before == below + 1:
        return []
    rows = list(matching(reader, query).filter(entry__gt=below)[: SHOWN_PER_RUN + 1])
    items: list[VisibleEntry | Fold] = [reader.show(row) for row in rows[:SHOWN_PER_RUN]]
    if len(rows) > SHOWN_PER_RUN:
        items.append(Fold(replace(query, before=rows[-1].entry_id + 1, all=True)))
    return items


def _date_field() -> forms.DateField:
    return forms.DateField(
        required=False,
        input_formats=["%Y-%m-%d", "%d %b %Y", "%d %B %Y"],
        error_messages={"invalid": "Enter a date like 2026-03-24 or 24 Mar 2026."},
    )


class FilterForm(forms.Form):
    """Parses a list's query string, for pages, feeds and JSON."""

    q = forms.CharField(required=False, max_length=MAX_SEARCH_LENGTH)
    fleet = forms.CharField(required=False, max_length=64)
    kind = forms.CharField(required=False, max_length=32)
    author = forms.CharField(required=False, max_length=64)
    since = _date_field()
    until = _date_field()
    about = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    before = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    all = forms.BooleanField(required=False)

    def clean(self) -> dict[str, Any]:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", f"{until} is before 'since', {since}. Swap them.")
        return self.cleaned_data

    def query(self) -> Query:
        return Query(**self.cleaned_data)

    def error_message(self) -> str:
        return " ".join(f"'{name}': {errors[0]}" for name, errors in self.errors.items())
