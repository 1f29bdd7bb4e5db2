"""Runs the chosen workloads, and prints a table for each."""

import json
import resource
import signal
import time
from dataclasses import asdict

from benchmarks.report import Table
from benchmarks.router import programs
from benchmarks.router.contestants import lineup
from benchmarks.router.options import Options, parse
from benchmarks.router.works import balancing, faults, memory, overhead

OPEN_FILES = 16_384


def contestants_of(work: str, options: Options) -> list[str]:
    if work in overhead.WORKS:
        return options.only or lineup.FOR_OVERHEAD
    if work in balancing.WORKS:
        return options.only or lineup.FOR_BALANCING
    return ["fleetops"]


def measure(work: str, options: Options) -> Table:
    if work in overhead.WORKS:
        return overhead.measure(work, contestants_of(work, options), options)
    if work in balancing.WORKS:
        return balancing.measure(work, contestants_of(work, options), options)
    return faults.measure(options) if work == "faults" else memory.measure(options)


def find_programs(options: Options) -> dict[str, str]:
    """Returns the versions of the programs needed. A missing one ends the run before anything is measured."""
    programs.COMMANDS.update({"vllm-router": options.vllm_router, "litellm": options.litellm})
    needed = {lineup.CONTESTANTS[name][0] for work in options.works for name in contestants_of(work, options)}
    if overhead.WORKS.keys() & options.works:
        needed.add("wrk")
    return {name: programs.version_of(name) for name in sorted(needed)}


def main() -> None:
    options = parse()
    versions = find_programs(options)
    print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, most_files), most_files))
    # SIGTERM unwinds the stack as Ctrl-C does, which stops the processes that were started.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    results = {}
    for work in options.works:
        started = time.monotonic()
        table = measure(work, options)
        took_s = round(time.monotonic() - started)
        print(f"\n## {work}\n\n{table.markdown()}\n\nThis took {took_s} s.", flush=True)
        results[work] = asdict(table) | {"took_s": took_s}
        if options.json:
            options.json.write_text(json.dumps({"versions": versions, "works": results}, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Interrupted.") from None
