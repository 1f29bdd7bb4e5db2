"""Flags that several commands share, and the parsers of their values."""

import math
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from django.utils import timezone

from fleetops import durations
from fleetops.access.models import Scope
from fleetops.errors import Refusal
from fleetops.fleets.decisions import Sign
from fleetops.fleets.lifecycle import fleet_named
from fleetops.record.own_key import OwnKey
from fleetops.record.text import MAX_TEXT_BYTES
from fleetops.sizing.loadgen.client import MAX_TOKENS

SIZE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([MG]i?B)", re.IGNORECASE)
UNITS_BYTES = {"mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30}
# Leaves room for CRLF line endings and surrounding whitespace, which an entry's text does not keep.
MAX_FILE_BYTES = 4 * MAX_TEXT_BYTES
MAX_WORKERS = 256


def duration(text: str) -> timedelta:
    try:
        return durations.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def seconds(text: str) -> float:
    return duration(text).total_seconds()


def size_or_auto(text: str) -> int:
    """Parses a size such as 16GiB into bytes. `auto` gives 0."""
    if text == "auto":
        return 0
    match = SIZE.fullmatch(text.strip())
    if not match or (size := round(float(match[1]) * UNITS_BYTES[match[2].lower()])) < 10**6:
        raise ArgumentTypeError(f"{text!r} is not auto, or a size of 1MB or more, like 512MiB or 16GiB")
    return size


def text_file(name: str) -> str:
    """Reads a UTF-8 file, or standard input for `-`."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ArgumentTypeError(f"{name} is far over the limit of {MAX_TEXT_BYTES // 1024} KiB")
    with suppress(UnicodeDecodeError):
        # UTF-16 without a byte-order mark can be valid UTF-8, with a NUL after each letter.
        if b"\0" not in content:
            return content.decode("utf-8-sig")
    raise ArgumentTypeError(f"{name} is not UTF-8 text. Save it again, and choose the encoding UTF-8.")


def add_text(parser: ArgumentParser, name: str, help: str, *, required: bool) -> None:
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument(f"--{name}", metavar="TEXT", help=help)
    from_file = f"read --{name} from a UTF-8 file; - is standard input"
    group.add_argument(f"--{name}-file", dest=name, type=text_file, metavar="FILE", help=from_file)


def add_repeatable(parser: ArgumentParser, flag: str, metavar: str, help: str, type: type = str) -> None:
    help = f"{help}; repeatable"
    parser.add_argument(flag, type=type, metavar=metavar, action="append", default=[], help=help)


def add_cites(parser: ArgumentParser) -> None:
    add_repeatable(parser, "--cite", "N", "cite entry N as evidence", int)


def add_own_key(parser: ArgumentParser) -> None:
    help = "sign with your own OpenSSH key; give the .pub file if the key is in ssh-agent"
    parser.add_argument("--key", dest="own_key", type=lambda at: OwnKey(Path(at)), metavar="FILE", help=help)


def signer_from(options: dict[str, Any]) -> Sign | None:
    key: OwnKey | None = options["own_key"]
    return key.sign if key else None


def add_grant(parser: ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER", help="a user, or @GROUP")
    parser.add_argument("scope", metavar="SCOPE", choices=Scope.values, help=", ".join(Scope.values))
    add_fleet_limit(parser)


def add_expiry(parser: ArgumentParser) -> None:
    parser.add_argument("--expires", type=duration, metavar="7d", help="its lifetime (default: unlimited)")


def expiry_from(options: dict[str, Any]) -> datetime | None:
    return timezone.now() + options["expires"] if options["expires"] else None


def add_fleet_limit(parser: ArgumentParser) -> None:
    parser.add_argument("--fleet", metavar="F", help="limit it to this fleet (default: every fleet)")


def limiting_fleet_id(options: dict[str, Any]) -> str:
    # An empty --fleet, as from an unset shell variable, must not mean every fleet.
    return "" if options["fleet"] is None else fleet_named(options["fleet"]).id


def add_web_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--bind", metavar="HOST:PORT", default="127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--workers", type=int, metavar="N", default=2, help="web workers (default: 2)")


def web_workers(options: dict[str, Any]) -> int:
    if not 1 <= (count := int(options["workers"])) <= MAX_WORKERS:
        raise Refusal(f"--workers takes from 1 to {MAX_WORKERS}, not {count}.")
    return count


def count_up_to(high: int, low: int = 1) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not low <= int(text) <= high:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")
        return int(text)

    return count


tokens = count_up_to(MAX_TOKENS)


def factor(text: str) -> float:
    if not 1e-6 <= float(text) <= 1e6:
        raise ArgumentTypeError(f"{text!r} is not a number from 0.000001 to 1000000")
    return float(text)


def rounded(value: float) -> str:
    """Formats a number to three significant figures, with no exponent."""
    # Round before the logarithm, so that 9.999 becomes 10.0.
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}"))) if value > 0 else 0
    return f"{value:,.{max(0, min(4, decimals))}f}"
