"""Builds the URLs that pages link to on the running site. An export uses `RelativeLinks` instead."""

from dataclasses import dataclass
from urllib.parse import urlencode

from django.templatetags.static import static

from fleetops.thread.pages.listing import Query


@dataclass(frozen=True)
class Links:
    # Empty for pages. Feeds and JSON use the site's public URL.
    root: str = ""
    as_stranger: bool = False
    live = True

    def thread(self) -> str:
        return self._page("")

    def entry(self, seq: int) -> str:
        return self._page(f"entries/{seq}/")

    def fleet(self, name: str) -> str:
        return self._page(f"fleets/{name}/")

    def verify(self) -> str:
        return self._page("log/")

    def listing(self, query: Query) -> str:
        parameters = query.parameters
        return self._page(f"fleets/{parameters.pop('fleet')}/" if query.fleet else "", **parameters)

    def about(self, seq: int) -> str:
        return self.listing(Query(about=seq))

    def file(self, name: str) -> str:
        return self.path(f"log/{name}")

    def feed(self, fleet_name: str = "") -> str:
        return self.path(f"fleets/{fleet_name}/feed.atom" if fleet_name else "feed.atom")

    def feed_of(self, query: Query) -> str:
        parameters = query.parameters
        parameters.pop("fleet", None)
        return self.feed(query.fleet) + (f"?{urlencode(parameters)}" if parameters else "")

    def static(self, name: str) -> str:
        return static(name)

    def path(self, path: str) -> str:
        return f"{self.root}/{path}"

    def _page(self, path: str, **parameters: object) -> str:
        if self.as_stranger:
            parameters["as"] = "stranger"
        return self.path(path) + (f"?{urlencode(parameters)}" if parameters else "")
