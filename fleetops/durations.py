import re
from datetime import timedelta

DURATION = re.compile(r"([0-9]{1,13}(?:\.[0-9]+)?) ?(ms|s|m|h|d|y)")
UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
LONGEST_DAYS = 36500


def parse(text: str) -> timedelta:
    match = DURATION.fullmatch(text.strip())
    seconds = float(match[1]) * UNITS_S[match[2]] if match else 0
    # Any less would round to nothing, which reads as a flag that was not given.
    if not timedelta.resolution.total_seconds() <= seconds <= LONGEST_DAYS * UNITS_S["d"]:
        raise ValueError(
            f"{text[:100]!r} is not a duration like 500ms, 90s, 30m, 12h or 7d, up to {LONGEST_DAYS}d"
        )
    return timedelta(seconds=seconds)
