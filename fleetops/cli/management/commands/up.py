from argparse import ArgumentParser
from typing import Any

from fleetops.cli import base
from fleetops.errors import Refusal
from fleetops.supervisor.first_run import DEMO_MODEL
from fleetops.supervisor.site import Options, Site

MAX_WORKERS = 256


class Command(base.Command):
    help = "Run a whole site on this host, until Ctrl-C."
    example = "up --bind 127.0.0.1:8080"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--bind", metavar="HOST:PORT", default="127.0.0.1:8000", help="default: %(default)s"
        )
        parser.add_argument("--workers", type=int, metavar="N", default=2, help="web workers (default: 2)")
        demo = parser.add_mutually_exclusive_group()
        demo.add_argument("--no-demo", action="store_true", help="on the first run, make no demo fleet")
        demo.add_argument(
            "--model", metavar="ID_OR_DIR", help=f"the demo fleet's model (default: {DEMO_MODEL})"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if not 1 <= options["workers"] <= MAX_WORKERS:
            raise Refusal(f"--workers takes from 1 to {MAX_WORKERS}, not {options['workers']}.")
        demo_model = None if options["no_demo"] else options["model"] or DEMO_MODEL
        Site(Options(options["bind"], options["workers"], demo_model)).run()
