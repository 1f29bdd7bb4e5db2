"""`fleetops web`."""

from argparse import ArgumentParser
from typing import Any

from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.supervisor.tiers import run_web


class Command(base.Command):
    help = "Run only the router and the pages, until Ctrl-C. SIGUSR2 reloads the code; open streams finish."
    example = "web --bind 10.0.0.11:8000 --workers 4"

    def add_arguments(self, parser: ArgumentParser) -> None:
        common.add_web_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        workers = common.web_workers(options)
        base.require_site()
        run_web(options["bind"], workers)
