import os
import signal
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import django

WORKS = ("speed", "advice", "traces", "paced", "engine")
MODULES = {"paced": "live", "engine": "live", "traces": "advice"}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.sizing")
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--traces", type=Path, required=True, help="the folder that holds the public traces")
    options = parser.parse_args()
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    django.setup()
    # Every way of being stopped unwinds as Ctrl-C does, which ends the processes that were started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for work in options.works:
        measure = getattr(import_module(f"benchmarks.sizing.{MODULES.get(work, work)}"), f"measure_{work}")
        print(f"\n## {work}\n\n{measure(options.traces.absolute()).markdown()}", flush=True)


if __name__ == "__main__":
    main()
