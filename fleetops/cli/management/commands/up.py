"""`fleetops up`."""

from argparse import ArgumentParser
from typing import Any

from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.storage import temp_files
from fleetops.supervisor.first_run import DEMO_MODEL
from fleetops.supervisor.up import SiteSupervisor


class Command(base.Command):
    help = "Run a whole site on this host, until Ctrl-C."
    example = "up --bind 127.0.0.1:8080"

    def add_arguments(self, parser: ArgumentParser) -> None:
        common.add_web_flags(parser)
        demo = parser.add_mutually_exclusive_group()
        demo.add_argument("--no-demo", action="store_true", help="on the first run, make no demo fleet")
        demo.add_argument(
            "--model", metavar="ID_OR_DIR", help=f"the demo fleet's model (default: {DEMO_MODEL})"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        temp_files.clear()
        demo_model = None if options["no_demo"] else options["model"] or DEMO_MODEL
        SiteSupervisor(options["bind"], common.web_workers(options), demo_model).run()
