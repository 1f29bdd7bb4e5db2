"""Starts a site, and injects faults or runs a soak test. It needs Linux; faults also need root and cc."""

import argparse
import shutil
import signal
import sys
from pathlib import Path

from benchmarks.drills.faults import FAULTS
from benchmarks.drills.runner import RATE, Drills
from benchmarks.drills.site import DrillSite, drill_site
from benchmarks.drills.soak import soak
from benchmarks.report import Table, at_most, progress

LONGEST_DRILL_S = 420


def drill(site: DrillSite, names: list[str]) -> Table:
    drills, rows, failed = Drills(site), [], 0
    for name in names:
        signal.alarm(LONGEST_DRILL_S)
        row, problems = drills.run(name, FAULTS[name])
        progress(" | ".join(map(str, row.values())))
        rows.append(row)
        failed += len(problems)
    method = f"{RATE} requests, 2 pages and 1 write a second. In brackets, those that failed."
    return Table(method, rows, [at_most("checks that failed", failed, 0)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drills", description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"default: {', '.join(FAULTS)}")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="postgresql")
    parser.add_argument(
        "--soak", type=float, metavar="MINUTES", help="run a soak test in place of the faults"
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the site's logs here")
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"there is no fault {min(unknown)!r}")
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("A step took too long."))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with drill_site(options.database, for_faults=not options.soak) as site:
        try:
            signal.alarm(LONGEST_DRILL_S + round(60 * (options.soak or 0)))
            table = soak(site, options.soak) if options.soak else drill(site, options.faults or [*FAULTS])
        finally:
            signal.alarm(0)
            if options.logs:
                shutil.copytree(site.home / "logs", options.logs, dirs_exist_ok=True)
                (options.logs / "up.log").write_text(site.up.output)
    print(table.markdown())
    sys.exit(not all(target.met for target in table.targets))


if __name__ == "__main__":
    main()
