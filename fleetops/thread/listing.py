"""Which entries a list holds. Lists are paged by entry number, so a page does not shift as entries arrive."""

from dataclasses import dataclass, replace

from django.db.models import QuerySet

from fleetops.record.indexing import searchable
from fleetops.record.models import Body, Link
from fleetops.record.reading import Reader, Shown

PAGE_LENGTH = 20
# Of a run of routine entries between two written ones, the newest are shown and the rest folded.
SHOWN_OF_A_RUN = 2


@dataclass(frozen=True)
class Query:
    fleet: str = ""
    kind: str = ""
    author: str = ""
    q: str = ""
    # Only entries that refer to this one.
    about: int | None = None
    before: int | None = None
    all: bool = False

    @property
    def filtered(self) -> bool:
        return bool(self.kind or self.author or self.q or self.about)


@dataclass(frozen=True)
class Fold:
    query: Query


@dataclass(frozen=True)
class Page:
    items: list[Shown | Fold]
    older: Query | None


def matching(reader: Reader, query: Query) -> QuerySet[Body]:
    # That an entry matches tells something of its body, unless it is only the kind that matches.
    rows = reader.readable() if query.fleet or query.author or query.q or query.about else reader.listed()
    if query.fleet:
        rows = rows.filter(fleet_name=query.fleet)
    if query.kind:
        rows = rows.filter(kind=query.kind)
    if query.author:
        rows = rows.filter(author=query.author.lower().removeprefix("the "))
    for term in searchable(query.q).replace('"', " ").split():
        rows = rows.filter(words__contains=term)
    if query.about:
        rows = rows.filter(entry__in=Link.objects.filter(target=query.about).values("source"))
    return rows.filter(entry__lt=query.before) if query.before else rows


def written(reader: Reader, query: Query) -> QuerySet[Body]:
    """Those that are never folded away."""
    return matching(reader, query).filter(routine=False) & reader.readable()


def page_of(reader: Reader, query: Query) -> Page:
    folded = not (query.all or query.filtered)
    found = list((written if folded else matching)(reader, query)[: PAGE_LENGTH + 1])
    rows, more = found[:PAGE_LENGTH], len(found) > PAGE_LENGTH
    items: list[Shown | Fold] = []
    above = query.before
    for row in rows:
        if folded:
            items += _run(reader, replace(query, before=above), row.entry_id)
        items.append(reader.show(row))
        above = row.entry_id
    if folded and not more:
        items += _run(reader, replace(query, before=above), 0)
    return Page(items, replace(query, before=above) if more else None)


def _run(reader: Reader, query: Query, below: int) -> list[Shown | Fold]:
    if query.before == below + 1:
        return []
    rows = list(matching(reader, query).filter(entry__gt=below)[: SHOWN_OF_A_RUN + 1])
    items: list[Shown | Fold] = [reader.show(row) for row in rows[:SHOWN_OF_A_RUN]]
    if len(rows) > SHOWN_OF_A_RUN:
        items.append(Fold(replace(query, before=rows[-1].entry_id + 1, all=True)))
    return items
