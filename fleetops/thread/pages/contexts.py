"""What each public page holds. The site and the export render the same ones."""

from typing import Any

from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.record.visibility import Reader, VisibleEntry
from fleetops.thread.pages.annotations import annotate
from fleetops.thread.pages.cold_starts import cold_starts_of
from fleetops.thread.pages.current_decision import current_decisions
from fleetops.thread.pages.listing import PAGE_LENGTH, Fold, Page, Query, matching
from fleetops.thread.pages.references import references_of
from fleetops.thread.pages.shapes import review_of
from fleetops.thread.pages.stale_decisions import stale_by_fleet
from fleetops.thread.pages.track_record import track_record_of

# With more fleets than this, each gets a row in a table and not a card.
MAX_CARDS = 8


def list_context(reader: Reader, query: Query, page: Page) -> dict[str, Any]:
    entries = annotate(reader, (item for item in page.items if isinstance(item, VisibleEntry)))
    rows = [item if isinstance(item, Fold) else entries[item.seq] for item in page.items]
    front = not (query.before or query.filtered or query.all)
    in_force = current_decisions(reader, query.fleet) if front else []
    stale = stale_by_fleet(reader, in_force)
    return {
        "query": query,
        "rows": rows,
        "older": page.older,
        "front": front,
        # A feed holds only what is public.
        "has_feed": not query.fleet or fleet_is_known(Reader(), query.fleet),
        "in_force": in_force,
        "cards": [(each, stale[each.fleet_id]) for each in in_force],
        "review": review_of(reader, in_force[0]) if in_force and query.fleet else None,
        "cold_starts": front
        and query.fleet
        and cold_starts_of(reader, query.fleet, next(iter(in_force), None)),
        "track_record": track_record_of(reader, in_force[0].fleet_id) if in_force and query.fleet else None,
        "many": len(in_force) > MAX_CARDS,
    }


def fleet_is_known(reader: Reader, name: str) -> bool:
    """A name can be used again after a removal; its page has the entries of every fleet that bore it."""
    return matching(reader, Query(fleet=name)).exists()


def fleet_names(reader: Reader) -> list[str]:
    """Those with a page: one that has gone private keeps the entries that were public."""
    names = set(Fleet.objects.known_to(reader).values_list("name", flat=True))
    others = set(Fleet.objects.values_list("name", flat=True)) - names
    return sorted(names | {name for name in others if fleet_is_known(Reader(), name)})


def entry_context(reader: Reader, entry: VisibleEntry) -> dict[str, Any]:
    return dict(vars(references_of(reader, entry)))


def verify_context(reader: Reader) -> dict[str, Any]:
    entries = [reader.show(row) for row in reader.listed()[:PAGE_LENGTH]]
    return {"entries": entries, "head": entries[0], "log": log.log_id()}
