import re
import signal
import sys
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from fleetops.cli import base
from fleetops.cli.demo.temp_site import temp_site
from fleetops.cli.demo.tour import Tour
from fleetops.cli.flags import common
from fleetops.errors import Refusal
from fleetops.supervisor import address

DAY_S, DAYS_S = 180, (60, 3600)


class Command(base.Command):
    help = (
        "Show the whole loop on a synthetic day, in under ten minutes. It needs no model, and keeps nothing."
    )
    example = "demo"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--bind", metavar="HOST:PORT", default="127.0.0.1:0", help="default: any free port"
        )
        parser.add_argument(
            "--day", type=common.seconds, default=DAY_S, metavar="3m", help="how long its day lasts"
        )
        parser.add_argument("--exit", action="store_true", help="stop at the end, and do not wait for Enter")

    def handle(self, *args: Any, **options: Any) -> None:
        if not DAYS_S[0] <= (day_s := round(options["day"])) <= DAYS_S[1]:
            raise Refusal(f"--day goes from {DAYS_S[0]} s to {DAYS_S[1]} s, not {day_s} s.")
        address.parse(options["bind"])
        # However it is told to stop, it unwinds as Ctrl-C does, which stops the site.
        for each in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, signal.default_int_handler)
        minutes = round((2.2 * day_s + 60) / 60)
        self._write(f"This takes about {minutes} minutes. It touches no other site, and Ctrl-C ends it.")
        with temp_site(options["bind"]) as site:
            Tour(site, day_s, self._write).run()
            if sys.stdin.isatty() and not options["exit"]:
                password = re.findall(r"Password +(\S+)", site.output)[0]
                self._write(f"\nTo try the decision form, log in as admin with {password} at {site.url}/")
                with suppress(EOFError, KeyboardInterrupt):
                    input("Press Enter to stop the site and delete it. ")
        self._write("\nThe site is deleted. For your own traffic: fleetops advise FILE")

    def _write(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()
