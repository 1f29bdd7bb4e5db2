"""A file as people save it gives what a clean one does."""

import csv
import io
import random
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from fleetops.errors import Refusal
from tests.support.traffic_files import START, assert_same, table

TIMES = [
    lambda at: f"{at:%Y-%m-%dT%H:%M:%SZ}",
    lambda at: f"{at:%Y/%m/%d %H:%M}",
    lambda at: f"{at:%d.%m.%Y %H:%M:%S,000}",
    lambda at: f"{at:%d/%m/%y %H:%M}",
    lambda at: f"{at.month}/{at.day}/{at.year} {at:%I:%M %p}",
    lambda at: f"{at:%a, %d %b %Y %H:%M:%S} GMT",
    lambda at: f"{at:%B %d, %Y @ %H:%M:%S}.000",
    lambda at: f"{at:%Y-%m-%d %H:%M:%S %z %Z}",
    lambda at: f"{at:%Y%m%dT%H%M%SZ}",
    lambda at: at.astimezone(ZoneInfo("Asia/Kolkata")).isoformat(),
    lambda at: f"{at.astimezone(ZoneInfo('America/Los_Angeles')):%Y-%m-%d %H:%M %Z}",
    lambda at: f"{at.astimezone(ZoneInfo('Europe/Berlin')):%d/%b/%Y:%H:%M:%S %z}",
    lambda at: f"{at.astimezone(ZoneInfo('Europe/Berlin')):%a %b %d %Y %H:%M:%S GMT%z (%Z)}",
    lambda at: f"{at.timestamp():.0f}",
    lambda at: f"{at.timestamp():.0f}000",
    lambda at: f"{at.timestamp():.0f}000000000",
    lambda at: f"{at.timestamp() / 86400 + 25569:.6f}",
]
# The thousands separator and the decimal mark.
MARKS = [("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), ("\u00a0", ","), ("'", ".")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(85))
def test_any_mixture_of_habits_gives_the_same_trace(read, seed):
    draw = random.Random(seed)
    counts = [draw.randrange(20_000) for _ in range(30)]
    waits = [draw.randrange(300_000) / 100 for _ in counts]
    marks = dict(zip(b",.", draw.choice(MARKS), strict=True))
    spelled, case = TIMES[seed % len(TIMES)], draw.choice([str.lower, str.upper, str.title])
    rows = [
        [spelled(START + timedelta(minutes=n)), *f"{count:,}|{wait:,.2f}".translate(marks).split("|")]
        for n, (count, wait) in enumerate(zip(counts, waits, strict=True))
    ]
    rows += draw.choice([[], [["", "", ""]] * 3])
    draw.shuffle(rows)
    rows = [list(map(case, ["time", "requests", "queue time (ms)"])), *rows]
    rows += draw.choice([[], [["Total", str(sum(counts)), ""]]])
    order = draw.sample(range(3), 3)
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        lineterminator=draw.choice(["\n", "\r\n", "\r"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(
        draw.choice([[], [["Traffic, Zürich"], []], [["Exported", "2025-04-01", ""]]])
        + [[row[at] for at in order] for row in rows]
    )
    saved = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]))
    assert_same(read(saved), read(table("time,requests,queue_time_ms", counts, waits)))


@pytest.mark.parametrize(
    ("heading", "hour", "hints"),
    [
        ("time", 14, {"time_zone": "Europe/Berlin"}),
        ("minute_utc", 13, {"time_zone": "Europe/Berlin"}),
        ("Time (UTC+2)", 15, {}),
        ("Time (PDT)", 6, {}),
        ("Time [Asia/Tokyo]", 22, {}),
    ],
)
def test_a_zone_may_be_given_or_in_the_heading(read, heading, hour, hints):
    trace = read(f"{heading},requests\n2025-03-14 {hour}:00,1\n2025-03-14 {hour}:01,1\n", **hints)
    assert trace.start == START.timestamp()


def test_a_date_and_a_time_may_be_in_two_columns(read):
    trace = read("Date;Time;Requests\n14.03.2025;13:00;1\n14.03.2025;13:01;2\n(2 rows)\n2 rows selected\n")
    assert_same(trace, read(table("time,requests", [1, 2])))


def test_a_date_that_reads_both_ways_needs_a_flag(read):
    text = "time,requests\n03/04/2025 10:00,1\n03/04/2025 10:01,1\n"
    with pytest.raises(Refusal, match=r"line 2: '03/04/2025 10:00'.*--day-first or --month-first"):
        read(text)
    assert read(text, day_first=True).start - read(text, day_first=False).start == 30 * 86400


def test_a_date_far_into_the_file_settles_the_order(read, small_sample):
    rows = (f"{START + timedelta(days=-13, hours=hour):%m/%d/%Y %H:%M},1\n" for hour in range(320))
    assert read("time,requests\n" + "".join(rows)).known_s == 320 * 3600


def test_a_number_that_reads_both_ways_needs_a_flag(read):
    text = table("time;rps", ["1,250", "2,500"], separator=";")
    with pytest.raises(Refusal, match=r"line 2: '1,250'.*--decimal"):
        read(text)
    assert (read(text, decimal=",").total, read(text, decimal=".").total) == (225, 225_000)


@pytest.mark.parametrize(
    "row",
    [
        "2025-03-14,Total,3",
        "2025-03-14 Total,,3",
        "Grand Total,,3",
        "Gesamtergebnis,,3",
        "Exported by Kim, platform team",
    ],
)
def test_subtotals_and_footers_are_not_traffic(read, row):
    trace = read(f"date,time,requests\n2025-03-14,13:00,1\n2025-03-14,13:01,2\n{row}\n")
    assert_same(trace, read(table("time,requests", [1, 2])))


def test_an_hour_needs_no_minutes(read):
    trace = read("hour,requests\n11 AM,1\n12 PM,2\n1pm,3\n")
    assert (trace.step_s, list(trace.counts)) == (3600, [1, 2, 3])
    assert "one day" in trace.notes[-1]


@pytest.mark.parametrize(("late", "last"), [("1.234", 1234), ("1.234,0", 1234), ("12,5", 12.5)])
def test_a_mark_far_into_the_file_is_read_with_the_rest(read, small_sample, late, last):
    assert read(table("time;requests", [987] * 30 + [late], separator=";")).counts[-1] == last


def test_windows_1252_is_decoded_for_a_label(read):
    text = table("time,region,requests", ["Zürich", "Zürich"], [2, 1]) + table("", ["Köln"] * 2, [9, 9])
    assert read(text.encode("cp1252"), series=("region=zürich",)).total == 3


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        ("850ms", 0.85),
        ("2m", 120),
        ("2.5 min", 150),
        ("1 h", 3600),
        ("40 µs", 4e-5),
        ("1m30.5s", 90.5),
        ("0:01:30", 90),
        ("PT1H2S", 3602),
    ],
)
def test_each_cell_may_have_its_own_unit(read, cell, seconds):
    trace = read(f"timestamp,id,latency\n1750000000.5,a,3 s\n1750000001.2,b,{cell}\n")
    assert list(trace.requests.service_s) == [3, seconds]


def test_a_logs_repeated_hour_is_kept_apart(read):
    times = [f"2025-10-26 02:{minute:02}:07" for minute in (10, 9, 50, 5, 40)]
    trace = read("\n".join(["timestamp", *times]), time_zone="Europe/Berlin")
    assert list(trace.requests.arrived_s / 60) == [0, 1, 41, 56, 91]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Los_Angeles", "Australia/Sydney"])
@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S.25", "%m/%d/%Y %H:%M:%S.25", "%d %b %Y %H:%M:%S.25"])
def test_local_times_are_right_through_a_years_changes_of_the_clocks(read, zone, spelling):
    times = [START + timedelta(hours=2000 + 0.4 * n) for n in range(20_000)]
    trace = read(
        "\n".join(["time", *(f"{at.astimezone(ZoneInfo(zone)):{spelling}}" for at in times)]), time_zone=zone
    )
    assert list(trace.start + trace.requests.arrived_s) == [at.timestamp() + 0.25 for at in times]
