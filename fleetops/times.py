"""Times as entries, URLs and JSON state them."""

from datetime import UTC, datetime


def rfc3339(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def rfc3339_or_none(time: datetime | None) -> str | None:
    return rfc3339(time) if time else None


def stamp(unix_time: float) -> str:
    return rfc3339(datetime.fromtimestamp(unix_time, UTC))
