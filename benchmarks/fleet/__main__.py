"""Runs the named fleet benchmarks, and prints their tables."""

import signal
from argparse import ArgumentParser

from benchmarks.fleet import partition, reconciling, starts, steps

WORKS = {
    "starts": starts.measure,
    "steps": steps.measure,
    "partition": partition.measure,
    "reconcile": reconciling.measure,
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.fleet")
    parser.add_argument("works", nargs="+", choices=list(WORKS))
    works = parser.parse_args().works
    # SIGTERM unwinds as Ctrl-C does, which stops the processes that were started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for work in works:
        print(f"\n## {work}\n\n{WORKS[work]().markdown()}", flush=True)


if __name__ == "__main__":
    main()
