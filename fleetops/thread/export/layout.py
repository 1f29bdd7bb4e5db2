"""The paths of an export's pages. Links name index.html, because file:// URLs do not add it."""

from dataclasses import dataclass

from django.db.models import QuerySet

from fleetops.record.format import sha256
from fleetops.record.models import Body
from fleetops.record.visibility import Reader
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import Query, matching, non_routine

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
