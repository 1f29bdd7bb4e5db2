"""Finds a table's columns of times, and decides which is the arrival."""

import re

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.dates import parse_date
from fleetops.sizing.importers.hints import LATER_MOMENTS, Hints, Kind, Moment
from fleetops.sizing.importers.table import Column, Table, listed
from fleetops.sizing.importers.times import Times
from fleetops.sizing.traffic.trace import Gauge

SPLITS = "date time, day time, date hour minute, day hour minute, date hour, day hour, hour minute"
# "completed" may be a count. So may "first_token_time" be a duration, which its kind shows.
MAY_BE_NO_TIME = ".*(?:ed|sent|done)|completion.*"
Found = dict[Times, Moment]


def time_columns(table: Table, named: dict[Column, Kind], hints: Hints) -> Found:
    """Returns what each column of times marks, in the order in which they could be the arrival."""
    found: Found = {}
    of_format = [each for each in table.columns if each.alias != each.name and names.moment_of(each.alias)]
    for column in sorted({*(of_format or table.columns), *named}, key=lambda each: each.name):
        moment = named.get(column) or names.moment_of(column.alias)
        by_name = moment or any(names.fits(word, rf"{names.TIME}|t\d?") for word in names.words(column.alias))
        may_be_times = column.mostly(parse_date) or (by_name and column.is_numeric)
        if may_be_times and isinstance(moment, Moment | None):
            times = Times([column], hints)
            is_sure = moment and not (names.kind_of(column.alias) or column.is_named(MAY_BE_NO_TIME))
            is_clock = times.written[0] and not names.kind_of(column.alias)
            if is_sure or is_clock or column in named or (times.dated and not times.serial):
                found[times] = moment or Moment.UNNAMED

    def order(times: Times) -> tuple[int, ...]:
        # A time that never changes, or that is nested, is more likely a process's or a user's.
        rank, is_nested = list(Moment).index(found[times]), "." in times.first.alias
        is_late = rank >= list(Moment).index(Moment.SCHEDULED)
        return not times.dated, is_late, len(set(times.first.filled)) == 1, is_nested, rank

    return {times: found[times] for times in sorted(found, key=order)}


def arrival_in(table: Table, found: Found, hints: Hints) -> tuple[Times, Moment]:
    """Returns the time of each row, and what it marks."""
    end = next((times for times in found if found[times] is Moment.ENDED and times.dated), None)
    # A log's own time may be that of the end.
    vague = [times for times in found if found[times] in (Moment.TIME, Moment.UNNAMED)]
    late = [times for times in vague if end and not (end.sample - times.sample > 2e-3).any()]
    columns = [times.first for times in found if times not in late]
    # If a name suggests times but their form is unknown, reading them will report the line.
    by_name = [each for each in table.columns if names.moment_of(each.alias) or each.name == "column 1"]
    columns += [each for each in by_name if not names.kind_of(each.alias) or each.is_named("elapsed.*")]
    if not (columns := table.named(hints.time_column) if hints.time_column else columns):
        wanted = f"column {hints.time_column!r}" if hints.time_column else "column of times"
        raise Refusal(f"{table.file} has no {wanted} among {listed(table.names, 12)}. Give --time-column.")
    plain = {re.sub("utc|local", "", names.key(times.first.alias)): times for times in found}
    for split in (each.split() for each in SPLITS.split(",") if set(each.split()) <= plain.keys()):
        first, *rest = parts = [plain[name] for name in split]
        is_whole = (first.dated and times_of_day(first) > 2) or any(each.dated for each in rest)
        if not is_whole and columns[0] in [each.first for each in parts]:
            return Times([each.first for each in parts], hints), Moment.PERIOD
    known = (each for each in found.items() if each[0].first is columns[0])
    return next(known, None) or (Times(columns[:1], hints), names.moment_of(columns[0].alias) or Moment.TIME)


def later_moments(
    table: Table, found: Found, arrival: Times, marks: Moment, hints: Hints
) -> dict[Moment, Times]:
    """Returns the other moments of a logged request. Asks if another time could be the arrival."""
    moments: dict[Moment, Times] = {}
    for times, moment in found.items():
        if times.first in arrival.parts or marks is Moment.ENDED:
            continue
        after_s = usual_apart_s(times, arrival)
        is_equal = moment is marks or (moment is Moment.UNNAMED and marks in (Moment.TIME, Moment.PERIOD))
        is_earlier = after_s < 0 and moment not in (Moment.PERIOD, Moment.UNNAMED, *LATER_MOMENTS)
        # No request takes a day, so then the first is the time of something else.
        is_rival = is_earlier or (is_equal and after_s) or (moment is Moment.TIME and after_s > 86400)
        if is_rival and times.dated == arrival.dated and times_of_day(times) > 1 and not hints.time_column:
            raise Refusal(
                f"{table.file} has two times that could be a request's arrival: {arrival.first} and "
                f"{times.first}. Name it with --time-column. For an end, add --means COLUMN=ended-at."
            )
        # Beside an arrival, "started_at" says when the wait ended.
        is_after_wait = moment is Moment.STARTED and not is_equal and after_s >= 0
        moments.setdefault(Moment.SCHEDULED if is_after_wait else moment, times)
    # With no dates, "first_token_s" may count from the log's start or from the request's.
    is_settled = arrival.dated or {Moment.FIRST_TOKEN, Gauge.TTFT} & {kind for _, kind in hints.means}
    for each in (each for each in table.columns if names.moment_of(each.alias) is Moment.FIRST_TOKEN):
        if not is_settled and each.filled[1:] and not (Times([each], hints).sample < arrival.sample).any():
            flags = f"--means {each.name}=first-token-at or --means {each.name}=ttft"
            raise Refusal(f"{table.file}: {each} may be moments or durations. Give {flags}.")
    # An engine's own moments may be on a monotonic clock, and then count from the queued one.
    dated = moments.get(Moment.QUEUED, arrival).dated
    return {
        moment: times for moment, times in moments.items() if moment in LATER_MOMENTS and times.dated == dated
    }


def times_of_day(times: Times) -> int:
    return len(set(times.sample[times.sample >= 0] % 86400))


def usual_apart_s(times: Times, other: Times) -> float:
    """It is 0 for the same times, also if they are rounded to the second or in another zone."""
    apart = (times.sample - other.sample)[~np.isnan(times.sample - other.sample)]
    slack_s = 2e-3 if (times.sample % 1 > 0).any() == (other.sample % 1 > 0).any() else 1
    is_same = (abs(apart) < 86400) & ((apart + slack_s) % 900 < 2 * slack_s)
    return 0 if is_same.all() else float(np.median(apart))
