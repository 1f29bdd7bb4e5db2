"""Simulates open dashboards with no browser, by sending the requests in a page's htmx attributes."""

import html
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

from benchmarks.router.loopback import HOST


@dataclass(frozen=True)
class Viewer:
    port: int
    session: str

    def get(self, path: str, *, refresh: bool = False) -> str:
        headers = {"Cookie": f"sessionid={self.session}"} | ({"HX-Request": "true"} if refresh else {})
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("GET", path, headers=headers)
            if (response := connection.getresponse()).status != 200:
                raise SystemExit(f"{path} answered {response.status}.")
            return response.read().decode()

    def time_ms(self, path: str) -> float:
        started = time.perf_counter()
        self.get(path)
        return 1000 * (time.perf_counter() - started)

    def refreshes_of(self, page: str) -> list[tuple[str, int]]:
        found = re.findall(r'hx-get="([^"]+)" hx-trigger="every (\d+)s', self.get(page))
        return [(html.unescape(path), int(every_s)) for path, every_s in found]

    @contextmanager
    def refreshing(self, refreshes: Sequence[tuple[str, int]]) -> Iterator[None]:
        """Sends each refresh on its own schedule, however slow the answers. Their starts are staggered."""
        closed, started = threading.Event(), time.monotonic()

        def refresh_repeatedly(place: int, path: str, every_s: int) -> None:
            due = started + every_s * place / len(refreshes)
            while not closed.wait(max(0, due - time.monotonic())):
                self.get(path, refresh=True)
                due += every_s

        with ThreadPoolExecutor(max(1, len(refreshes))) as pool:
            asking = [pool.submit(refresh_repeatedly, place, *each) for place, each in enumerate(refreshes)]
            try:
                yield
            finally:
                closed.set()
        for each in asking:
            each.result()
