"""Measures how pages, export and verify scale with the record's size, against the smallest size."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import django

FLEETS = 10
ROUNDS = 100
WORDS = "peak queue noon replica idle launch cache token night traffic slot cold".split()  # noqa: SIM905


def grow_to(size: int, chance: random.Random) -> None:
    """Six in ten entries are shapes; the rest are decisions, replies and lessons. One fleet is private."""
    from fleetops.access.models import User
    from fleetops.fleets.decisions import decide
    from fleetops.fleets.entries.notes import Note, respond, write_lesson
    from fleetops.fleets.models import Fleet
    from fleetops.fleets.proposals import Proposal
    from fleetops.record import log
    from fleetops.record.figures import Chart, Series, at_level
    from fleetops.record.models import Kind
    from fleetops.terminal import with_progress

    admin, fleets, head = User.objects.get(), list(Fleet.objects.all()), log.head().seq
    for _ in with_progress("Appending", range(head, size), size - head):
        fleet, text, draw = chance.choice(fleets), " ".join(chance.choices(WORDS, k=100)), chance.random()
        if draw < 0.6:
            load = Series("Demand", [round(chance.uniform(0, 100), 1) for _ in range(24)])
            chart = Chart("Demand", "% of peak", "simulated", "Hour", [*map(str, range(24))], [load])
            log.append(fleet.draft(Kind.SHAPE, at_level(fleet.level, [], [chart])))
        elif draw < 0.8:
            decide(admin, fleet, Proposal(chance.randrange(2), text, [log.head().seq]))
        elif draw < 0.9:
            respond(admin, Kind.REPLY, fleet.decision_in_force().entry_id, Note(text))
        else:
            write_lesson(admin, fleet, Note(text, title=text[:40]))


def make_site() -> None:
    from django.conf import settings

    from fleetops.access.users import add_user
    from fleetops.fleets.lifecycle import add_fleet
    from fleetops.fleets.proposals import Proposal
    from fleetops.fleets.settings import FleetSettings
    from fleetops.supervisor.preflight import prepare_storage

    prepare_storage(settings.HOME)
    admin = add_user("admin", None, admin=True)
    for number in range(FLEETS):
        choices = FleetSettings(level="private" if number == FLEETS - 1 else "lessons")
        add_fleet(
            admin, f"fleet-{number}", Proposal(1, "Why"), urls=["http://unused.invalid/v1"], settings=choices
        )


def paths_to_time(size: int) -> dict[str, str]:
    from fleetops.record.visibility import Reader

    decision = Reader().readable().filter(kind="decision", entry__lt=size // 2)[0].entry_id
    return {
        "the first page": "/",
        "a deep page": f"/?before={size // 5}",
        "a decision": f"/entries/{decision}/",
        "the most cited entry": "/entries/2/",
        "a fleet's page": "/fleets/fleet-0/",
        "the feed": "/feed.atom",
        "a search that finds nothing": "/?q=absent",
    }


def time_pages(homes: dict[int, Path], paths: dict[int, dict[str, str]]) -> None:
    from django.db import connection
    from django.test import Client

    client = Client(SERVER_NAME="localhost")
    for page in paths[min(homes)]:
        times_ms: dict[int, list[float]] = {size: [] for size in homes}
        for _ in range(ROUNDS):
            for size, home in homes.items():
                # A connection for each request, as under gunicorn.
                connection.close()
                connection.settings_dict["NAME"] = home / "fleetops.sqlite3"
                started = time.perf_counter()
                status = client.get(paths[size][page]).status_code
                times_ms[size].append(1000 * (time.perf_counter() - started))
                assert status == 200, (page, status)
        report(page, {size: median(each) for size, each in times_ms.items()}, "ms")


def time_commands(homes: dict[int, Path]) -> None:
    for name, command in (("export", "export"), ("verify", "verify"), ("export, with nothing new", "export")):
        runs = {size: run(home, command, str(home / "export")) for size, home in homes.items()}
        report(name, {size: seconds for size, (seconds, _) in runs.items()}, "s")
        report("  its peak memory", {size: mib for size, (_, mib) in runs.items()}, "MiB")


def run(home: Path, *arguments: str) -> tuple[float, float]:
    # The command reports its own peak memory, because a child's ru_maxrss starts at its parent's size.
    program = "from fleetops.cli.main import main; main(); print(open('/proc/self/status').read())"
    started = time.perf_counter()
    status = subprocess.check_output(
        [sys.executable, "-c", program, *arguments], env=os.environ | {"FLEETOPS_HOME": str(home)}, text=True
    )
    return time.perf_counter() - started, int(status.split("VmHWM:")[1].split()[0]) / 1024


def report(name: str, figures: dict[int, float], unit: str) -> None:
    cells = "".join(f"{figure:12.1f} {unit:<3}" for figure in figures.values())
    print(f"{name:<30}{cells}{figures[max(figures)] / figures[min(figures)]:10.2f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 10_000, 100_000])
    sizes = sorted(parser.parse_args().sizes)
    with tempfile.TemporaryDirectory() as folder:
        growing = Path(folder, "growing")
        os.environ.pop("DATABASE_URL", None)
        os.environ.update(FLEETOPS_HOME=str(growing), DJANGO_SETTINGS_MODULE="fleetops.settings")
        from django.conf import settings
        from django.db import connection

        django.setup()
        settings.HOME.create()
        make_site()
        settings.SECRET_KEY = settings.HOME.secret_key.read_text()
        chance, homes, paths = random.Random(1), {}, {}
        for size in sizes:
            grow_to(size, chance)
            paths[size] = paths_to_time(size)
            connection.close()
            homes[size] = shutil.copytree(growing, Path(folder, str(size)))
        print(f"{'entries':<30}" + "".join(f"{size:12,}    " for size in sizes))
        time_pages(homes, paths)
        time_commands(homes)


if __name__ == "__main__":
    main()
