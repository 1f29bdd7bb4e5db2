"""`fleetops demo`: measures, advises, decides and checks on a temporary site."""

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
from fleetops.supervisor import web

DAY_S, DAYS_S = 180, (60, 3600)


class Command(base.Command):
    help = "Measure, advise, decide and check on a synthetic day, in under ten minutes. It needs no model."
    example = "demo"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--bind", metavar="HOST:PORT", default="127.0.0.1:0", help="the address (default: any free port)")
        add("--day", type=common.seconds, default=DAY_S, metavar="3m", help="the synthetic day's length")
        add("--exit", action="store_true", help="delete the temporary site without waiting for Enter")

    def handle(self, *args: Any, **options: Any) -> None:
        if not DAYS_S[0] <= (day_s := round(options["day"])) <= DAYS_S[1]:
            raise Refusal(f"--day goes from {DAYS_S[0]} s to {DAYS_S[1]} s, not {day_s} s.")
        web.parse_bind(options["bind"])
        # Treat these signals as Ctrl-C, so that the temporary site is always stopped.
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
