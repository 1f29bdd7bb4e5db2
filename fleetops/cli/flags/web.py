"""The flags of a command that runs the web server."""

from argparse import ArgumentParser
from typing import Any

from fleetops.errors import Refusal

MAX_WORKERS = 256


def add_web_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--bind", metavar="HOST:PORT", default="127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--workers", type=int, metavar="N", default=2, help="web workers (default: 2)")


def web_workers(options: dict[str, Any]) -> int:
    if not 1 <= (count := int(options["workers"])) <= MAX_WORKERS:
        raise Refusal(f"--workers takes from 1 to {MAX_WORKERS}, not {count}.")
    return count
