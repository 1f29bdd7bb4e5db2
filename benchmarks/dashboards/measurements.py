"""Measures database growth, page times, query counts and router throughput on a year-old site."""

import time
from statistics import median

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Sum
from django.db.models.functions import Length
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from benchmarks.dashboards.history import KEYS, HistoryGenerator, clock_at, copy_history
from benchmarks.dashboards.viewer import Viewer
from benchmarks.report import Row, Table, at_most, progress
from benchmarks.router.clients import wrk
from benchmarks.router.contestants.entry import Router
from benchmarks.router.upstreams.wire import MODEL
from benchmarks.router.works.overhead import SLOTS, WORKS
from fleetops.access.keys import ID_LENGTH, create_key
from fleetops.access.models import Scope, User
from fleetops.access.users import add_user
from fleetops.dashboards.charts.window import RANGES
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.models import DAY_S, Fleet, Replica, Rollup
from fleetops.fleets.proposals import Proposal
from fleetops.fleets.settings import FleetSettings
from fleetops.supervisor.preflight import prepare_storage

FLEETS, YEAR_DAYS = 20, 365
NAMES = [MODEL, *(f"fleet-{number}" for number in range(1, FLEETS))]
AGES_DAYS = (120, 240, YEAR_DAYS)
PAGE_LOADS = 50
REPLICA_COUNTS = (1, 10, 1000)
OPEN_PAGES = ["/dashboard/"] * 2 + [f"/dashboard/{name}/" for name in NAMES[:8]]
# A multiple of every refresh interval.
ROUND_S = 10


def growth(upstream_url: str) -> Table:
    """Generates a year of data and reports its size. The other measurements use the site that this leaves."""
    prepare_storage(settings.HOME)
    settings.SECRET_KEY = settings.HOME.secret_key.read_text()
    created, rows = int(time.time()) - YEAR_DAYS * DAY_S, list[Row]()
    with clock_at(created):
        admin, choices = add_user("admin", None, admin=True), FleetSettings(slots=SLOTS)
        first, *others = (
            add_fleet(admin, name, Proposal(1, "Why"), urls=[upstream_url], settings=choices)
            for name in NAMES
        )
        Fleet.objects.update(created_at=timezone.now())
    first.refresh_from_db()
    generator = HistoryGenerator(
        first, [create_key(admin, admin, [Scope.INFER])[:ID_LENGTH] for _ in range(KEYS)]
    )
    other_bytes = []
    for age in AGES_DAYS:
        progress(f"Generating up to day {age}")
        generator.generate_until(created + age * DAY_S)
        days = Rollup.objects.filter(step_s=DAY_S).aggregate(all=Sum(Length("total") + Length("by_key")))[
            "all"
        ]
        other_bytes.append(_bytes_in_use() - days)
        rows.append(
            {"day": age, "daily rollups, KiB": days / 2**10, "all the rest, MiB": other_bytes[-1] / 2**20}
        )
    for other in others:
        copy_history(first, other)
    return Table(
        "One fleet's database, as it ages.",
        rows,
        [at_most("the rest, last over first", other_bytes[-1] / other_bytes[0], 1.01)],
        [f"With {FLEETS} such fleets: {_bytes_in_use() / 2**30:.2f} GiB."],
    )


def page_times(viewer: Viewer) -> Table:
    fleet = f"/dashboard/{NAMES[1]}/"
    pages = {"the whole page": fleet, "its charts alone": f"{fleet}charts/", "usage": f"{fleet}usage/"}
    times = {(page, span): list[float]() for page in pages for span in RANGES}
    for _ in range(PAGE_LOADS):
        for (page, span), own in times.items():
            own.append(viewer.time_ms(f"{pages[page]}?range={span}"))
    return Table(
        f"Milliseconds over HTTP: medians of {PAGE_LOADS}, with the ranges interleaved.",
        [{"page": page} | {span: median(times[page, span]) for span in RANGES} for page in pages],
        [
            at_most(f"{page}: 1y over 1h", median(times[page, "1y"]) / median(times[page, "1h"]), 2)
            for page in pages
        ],
    )


def queries() -> Table:
    (client := Client(SERVER_NAME="localhost")).force_login(User.objects.get())
    fleet, paths = Fleet.objects.get(name=NAMES[1]), ("/dashboard/", f"/dashboard/{NAMES[1]}/", "/metrics")
    counts = {path: list[int]() for path in paths}
    # This is rolled back, so the controller never sees these replicas.
    with transaction.atomic():
        for replicas in REPLICA_COUNTS:
            more = replicas - fleet.replicas.live().count()
            Replica.objects.bulk_create(Replica(fleet=fleet, state="ready") for _ in range(more))
            for path, own in counts.items():
                with CaptureQueriesContext(connection) as made:
                    client.get(path)
                own.append(len(made))
        transaction.set_rollback(True)
    return Table(
        "Queries, by the replicas in one fleet.",
        [
            {"page": path} | dict(zip(map(str, REPLICA_COUNTS), own, strict=True))
            for path, own in counts.items()
        ],
        [at_most(f"{path}: more queries", own[-1] - own[0], 0) for path, own in counts.items()],
    )


def throughput(viewer: Viewer, router: Router, load_core: int, rounds: int) -> Table:
    refreshes = [each for page in OPEN_PAGES for each in viewer.refreshes_of(page)]
    rates: dict[bool, list[float]] = {False: [], True: []}
    for number in range(rounds):
        progress(f"Round {number + 1} of {rounds}")
        # Each goes first in turn, so that a drift in the host's speed favours neither.
        for is_watched in (number % 2 == 0, number % 2 == 1):
            with viewer.refreshing(refreshes if is_watched else []):
                counts = wrk.run(router, WORKS["instant"], ROUND_S, load_core)
            rates[is_watched].append(counts.answers_per_second)
    costs = sorted(100 * (1 - watched / alone) for alone, watched in zip(*rates.values(), strict=True))
    return Table(
        f"The whole site on one core, at 64 connections. {rounds} pairs of rounds of {ROUND_S} s.",
        [
            {"dashboards": len(OPEN_PAGES) if each else 0, "requests/s": median(own)}
            for each, own in rates.items()
        ],
        [at_most("cost in percent, the median of the pairs", median(costs), 10)],
        [f"Each pair: {', '.join(f'{each:.1f}' for each in costs)}."],
    )


def _bytes_in_use() -> int:
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(cursor.fetchone()[0])
