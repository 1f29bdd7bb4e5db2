"""Runs the sizing benchmarks named on the command line."""

import os
import signal
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import django

BENCHMARKS = ("speed", "advice", "traces", "paced", "engine")
MODULES = {"paced": "live", "engine": "live", "traces": "advice"}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.sizing")
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--traces", type=Path, required=True, help="the folder that holds the public traces")
    options = parser.parse_args()
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    django.setup()
    # Treat SIGTERM as Ctrl-C, so that the processes that were started are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in options.names:
        measure = getattr(import_module(f"benchmarks.sizing.{MODULES.get(name, name)}"), f"measure_{name}")
        print(f"\n## {name}\n\n{measure(options.traces.absolute()).markdown()}", flush=True)


if __name__ == "__main__":
    main()
