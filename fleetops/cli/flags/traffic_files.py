"""The flags of the commands that read traffic from files."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Mapping
from typing import Any

from fleetops.sizing.importers import Hints
from fleetops.sizing.importers.hints import KINDS, UNITS_S, Kind

DECIMAL_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}
HINTS = (
    *("means", "series", "time_column", "time_unit", "time_zone", "time_marks"),
    *("duration_unit", "day_first", "month_first", "decimal", "tokens", "sheet"),
)


def meaning(text: str) -> tuple[str | None, Kind]:
    # A series' name may contain "=", but a kind never does.
    column, _, kind = text.rpartition("=")
    if not (found := KINDS.get(kind.strip().lower().replace("_", "-"))):
        raise ArgumentTypeError(f"{kind!r} is not one of {', '.join(KINDS)}")
    return column.strip() or None, found


def duration_unit(text: str) -> tuple[str | None, str]:
    column, _, unit = text.rpartition("=")
    if unit not in UNITS_S:
        raise ArgumentTypeError(f"{unit!r} is not one of {', '.join(UNITS_S)}")
    return column.strip() or None, unit


def add_hints(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for ambiguous files")
    add = group.add_argument
    kinds = (
        "what the numbers are: requests (one to a row), count (per interval), rate (per second), "
        f"{', '.join(list(KINDS)[3:])}; repeatable"
    )
    add("--means", type=meaning, action="append", metavar="[COLUMN=]KIND", help=kinds)
    only = "read only the series or rows with this label, or with this text in their name; repeatable"
    add("--series", action="append", metavar="LABEL=VALUE", help=only)
    add("--time-column", metavar="COLUMN", help="the column that has the time")
    add("--time-unit", choices=list(UNITS_S), help="the unit of times that are plain numbers")
    add("--time-zone", metavar="ZONE", help="the zone of times that have none, such as Europe/Berlin")
    add(
        "--time-marks", choices=["start", "end"], help="whether a time starts or ends its interval or request"
    )
    units = f"the unit of latencies and queue times that have none: {', '.join(UNITS_S)}; repeatable"
    add("--duration-unit", type=duration_unit, action="append", metavar="[COLUMN=]UNIT", help=units)
    add("--tokens", choices=["total", "mean"], help="what tokens beside a count of requests are")
    add("--sheet", metavar="NAME", help="the sheet of a workbook to read")
    order = group.add_mutually_exclusive_group()
    order.add_argument("--day-first", action="store_true", help="01/02/2024 is 1 February")
    order.add_argument("--month-first", action="store_true", help="01/02/2024 is 2 January")
    add("--decimal", choices=list(DECIMAL_MARKS), metavar="{point,comma}", help="the decimal mark")


def hints_in(options: Mapping[str, Any], *, time_zone: str = "UTC", queue_target_s: float = 1) -> Hints:
    return Hints(
        time_zone=options["time_zone"] or time_zone,
        queue_target_s=queue_target_s,
        means=tuple(options["means"] or ()),
        series=tuple(options["series"] or ()),
        time_column=options["time_column"],
        time_unit=options["time_unit"],
        duration_units=tuple(options["duration_unit"] or ()),
        token_totals=options["tokens"] and options["tokens"] == "total",
        sheet=options["sheet"],
        day_first=options["day_first"] or (False if options["month_first"] else None),
        decimal=DECIMAL_MARKS.get(options["decimal"]),
        time_ends=options["time_marks"] and options["time_marks"] == "end",
    )
