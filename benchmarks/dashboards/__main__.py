"""Measures the dashboards, with a year of data for 20 fleets. It needs Linux, wrk and 4 GiB of disk."""

import argparse
import os
import re
import tempfile

import django

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server
from benchmarks.report import Table
from benchmarks.router import cores, programs
from benchmarks.router.contestants.entry import Router
from benchmarks.router.contestants.site import KEY_LIMITS, Commands
from benchmarks.router.loopback import HOST, free_port, url_of


def show(table: Table) -> None:
    print(table.markdown(), end="\n\n", flush=True)


def measure(commands: Commands, rounds: int) -> None:
    # These need Django set up.
    from django.test import Client

    from benchmarks.dashboards import measurements
    from benchmarks.dashboards.viewer import Viewer
    from fleetops.access.models import User

    (site_core, load_core), port = cores.two_cores(), free_port()
    os.sched_setaffinity(0, {load_core})
    upstream = [*PYTHON, "benchmarks.router.upstreams.instant", str(port)]
    up = [*PYTHON, "fleetops", "up", "--no-demo", "--bind", f"{HOST}:0", "--workers", "1"]
    with Server(upstream, FROM_THIS_CHECKOUT, load_core):
        show(measurements.growth(f"{url_of(port)}/v1"))
        with Server(up, commands.variables, site_core) as server:
            server.wait_until(lambda: "fleetops is up" in server.output)
            key = commands.run("key", "create", "admin", "--scope", "infer", *KEY_LIMITS)
            router = Router(server, int(re.findall(r"API +http://\S+:(\d+)", server.output)[0]), key)
            router.wait_until_it_answers()
            (client := Client()).force_login(User.objects.get())
            viewer = Viewer(router.port, client.cookies["sessionid"].value)
            show(measurements.page_times(viewer))
            show(measurements.throughput(viewer, router, load_core, rounds))
            show(measurements.queries())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="pairs, with and without dashboards")
    rounds = parser.parse_args().rounds
    programs.version_of("wrk")
    with tempfile.TemporaryDirectory(prefix="dashboards-benchmark-") as home:
        for name in ("DATABASE_URL", "REDIS_URL", "FLEETOPS_PUBLIC_URL"):
            os.environ.pop(name, None)
        os.environ.update(FLEETOPS_HOME=home, DJANGO_SETTINGS_MODULE="fleetops.settings")
        django.setup()
        from django.conf import settings

        settings.HOME.create()
        measure(Commands(home), rounds)


if __name__ == "__main__":
    main()
