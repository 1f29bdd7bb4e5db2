"""The time flags and the dry-run report that `import` and `imports` share."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo

from fleetops.fleets.models import Fleet
from fleetops.record.figures import Level

YEARS = range(2000, 3000)


def moment(text: str) -> datetime:
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text.strip())).year in YEARS:
            return time
    raise ArgumentTypeError(f"{text!r} is not a time like 2026-03-01 or 2026-03-01T09:00+01:00, from 2000 on")


def in_zone_of(fleet: Fleet, time: datetime | None) -> datetime | None:
    """Converts a time to UTC. A time without a zone is taken to be in the fleet's."""
    return time.replace(tzinfo=time.tzinfo or ZoneInfo(fleet.time_zone)).astimezone(UTC) if time else None


def describe_forecast(fleet: Fleet, forecast: dict[str, Any]) -> list[str]:
    """Returns the closing lines of a dry run, which say what the site would publish."""
    lines = []
    if new := forecast["new_shapes"]:
        where = "withheld from anonymous readers" if fleet.level == Level.PRIVATE else "on the public record"
        lines.append(
            f"The site would sign {len(new)} new {'shape' if len(new) == 1 else 'shapes'}, {where}, "
            f"from {new[0]['from']} until {new[-1]['until']}."
        )
    for name, act in (
        ("superseded_shapes", "supersede the shapes in these entries"),
        ("withdrawn_shapes", "withdraw the shapes in these entries"),
        ("decisions_checked", "check these decisions for the first time, and may publish outcomes"),
        ("decisions_checked_again", "check the outcomes of these decisions again"),
    ):
        if seqs := forecast[name]:
            lines.append(f"The site would {act}: {_ranges(seqs)}.")
    if forecast["cold_starts"]:
        lines.append("The stored cold starts would change, and the site would publish their new figures.")
    return [*(lines or ["Nothing would be published."]), "This was a dry run: nothing was changed."]


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([each for _, each in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
