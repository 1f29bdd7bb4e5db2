"""Reads and writes lengths of time."""

import re
from datetime import timedelta

DURATION = re.compile(r"([0-9]{1,13}(?:\.[0-9]+)?) ?(ms|s|m|h|d|y)")
UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
LONGEST_DAYS = 36500
# Seconds, symbol and name, largest first.
WRITTEN_UNITS = (
    (86400.0, "days", "day"),
    (3600.0, "h", "hour"),
    (60.0, "min", "minute"),
    (1.0, "s", "second"),
)


def parse(text: str) -> timedelta:
    match = DURATION.fullmatch(text.strip())
    seconds = float(match[1]) * UNITS_S[match[2]] if match else 0
    # Any less would round to nothing, which reads as a flag that was not given.
    if not timedelta.resolution.total_seconds() <= seconds <= LONGEST_DAYS * UNITS_S["d"]:
        raise ValueError(
            f"{text[:100]!r} is not a duration like 500ms, 90s, 30m, 12h or 7d, up to {LONGEST_DAYS}d"
        )
    return timedelta(seconds=seconds)


def describe(seconds: float, *, exact: bool = False) -> str:
    """To three significant figures, as in "250 ms" or "2.5 h".

    With `exact`, which is for a value that someone chose, nothing is rounded: "150 minutes".
    """
    if exact:
        size, _, name = next((unit for unit in WRITTEN_UNITS if seconds % unit[0] == 0), WRITTEN_UNITS[-1])
        return f"{seconds / size:g} {name}{'' if seconds == size else 's'}"
    if seconds == UNITS_S["d"]:
        return "1 day"
    smallest = (0.001, "ms", "") if 0 < seconds < 0.9995 else WRITTEN_UNITS[-1]
    size, symbol, _ = next(
        (unit for unit in WRITTEN_UNITS if seconds >= 2 * unit[0] or seconds == unit[0]), smallest
    )
    return f"{float(f'{seconds / size:.3g}'):,g} {symbol}"
