"""Measures the time and memory of reading synthesized logs, beside another version.

python -m benchmarks.sizing.importing --baseline CHECKOUT
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.processes import CHECKOUT
from benchmarks.report import Row, Table, at_least, at_most, progress

MILLION, ROUNDS = 1_000_000, 3
REQUESTS = """SELECT TIMESTAMP '2026-03-14' + to_microseconds((n * 86400e6 / {0} + hash(n) % 5000)::BIGINT)
    AS sent, 1 + hash(n, 1) % 4000 AS prompt_tokens, 1 + hash(n, 2) % 800 AS output_tokens,
    200 + hash(n, 3) % 9000 AS latency_ms FROM range({0}) AS numbers(n)"""
ISO = "strftime(sent, '%Y-%m-%dT%H:%M:%S.%gZ') AS timestamp, * EXCLUDE sent"
NGINX = """strftime(sent, '::1 - - [%d/%b/%Y:%H:%M:%S +0000] "POST /v1/completions HTTP/1.1" 200 9 "-" "-" ')
    || printf('%.3f', latency_ms / 1000)"""
# Each has the number of requests, the columns, and how DuckDB writes them.
LOGS = {
    "CSV": (10 * MILLION, ISO, "csv"),
    "CSV, a tenth": (MILLION, ISO, "csv"),
    "CSV, 14.03.2026": (MILLION, ISO.replace("%Y-%m-%dT", "%d.%m.%Y ").replace("Z", ""), "csv"),
    "CSV, 14 Mar 2026": (MILLION, ISO.replace("%Y-%m-%dT", "%d %b %Y "), "csv"),
    "JSON lines": (MILLION, ISO, "json"),
    "Parquet": (MILLION, ISO, "parquet"),
    "nginx": (MILLION, NGINX, "csv, HEADER false, QUOTE ''"),
}
# The package had another name in 0.1.0.
READ = """import importlib, pathlib, sys
package = "reading" if pathlib.Path("fleetops/sizing/reading/files.py").exists() else "importers"
files = importlib.import_module(f"fleetops.sizing.{package}.files")
print(files.read_traffic([pathlib.Path(sys.argv[1])]).total)"""


class Cost(NamedTuple):
    seconds: float
    processor_s: float
    mebibytes: float


def write_log(path: Path, requests: int, columns: str, format: str) -> None:
    """In another process, since a child's peak memory includes its parent's."""
    query = f"COPY (SELECT {columns} FROM ({REQUESTS.format(requests)})) TO '{path}' (FORMAT {format})"
    program = "import duckdb, sys; duckdb.sql(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, query], check=True, stdout=subprocess.DEVNULL)


def cost_of(path: Path, requests: int, checkout: Path) -> Cost | None:
    """Returns None if that version does not count the requests."""
    began, command = time.monotonic(), [sys.executable, "-c", READ, str(path)]
    with subprocess.Popen(
        command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        counted, usage = float(process.stdout.read() or 0), os.wait4(process.pid, 0)[2]
    cost = Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    return cost if counted == requests else None


def measure(baseline: Path) -> Table:
    rows: list[Row] = []
    costs: dict[tuple[str, str], Cost] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (requests, columns, format) in LOGS.items():
            progress(name)
            write_log(path := Path(folder) / "log", requests, columns, format)
            rounds = [[cost_of(path, requests, each) for each in (CHECKOUT, baseline)] for _ in range(ROUNDS)]
            rows.append({"log": name, "requests": requests, "MB": path.stat().st_size / MILLION})
            for version, runs in zip(("", "baseline "), zip(*rounds, strict=True), strict=True):
                if all(runs):
                    costs[name, version] = cost = Cost(*map(median, zip(*runs, strict=True)))
                    rows[-1] |= dict(
                        zip((version + unit for unit in ("s", "CPU s", "MiB")), cost, strict=True)
                    )
    ours, theirs = costs["CSV", ""], costs["CSV", "baseline "]
    targets = [
        at_least("times the baseline's speed", theirs.seconds / ours.seconds, 3),
        at_least("the same, by processor time", theirs.processor_s / ours.processor_s, 3),
        at_most("MiB", ours.mebibytes, 1024),
        at_most("time for ten times the rows", ours.seconds / costs["CSV, a tenth", ""].seconds, 12),
    ]
    return Table(f"A new process for each read, with its start; medians of {ROUNDS} runs.", rows, targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizing.importing")
    parser.add_argument("--baseline", type=Path, required=True, metavar="CHECKOUT")
    print(measure(parser.parse_args().baseline).markdown())
