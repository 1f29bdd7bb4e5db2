import gzip
import json
import random
from argparse import ArgumentParser

import pytest

from fleetops.cli.flags.traffic_files import add_hints, hints_in
from fleetops.errors import Refusal
from fleetops.sizing.importers import Hints, read_traffic
from fleetops.sizing.importers.hints import TrafficKind
from fleetops.sizing.traffic.trace import Gauge
from tests.support.traffic_files import table

COUNTS = table("time,requests", [1, 2, 3])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "no rows"),
        ("time,requests\n", "no rows"),
        ("name,size\na,1\nb,2\n", "no column of times.*--time-column"),
        (table("time,requests", [1, "many", 3]), "line 3: 'many' in 'requests' is not a number"),
        (table("time,requests", [1, -2, 3]), "line 3: '-2'.*out of range"),
        (table("time,requests", [1, "2,5", 3]), "line 3 has more cells"),
        (table("time,requests", [1, '"2', 3]), "line 3: a quotation mark"),
        (table("time,requests", [1]), "only one time"),
        (COUNTS + "2025-02-30 10:00,1\n", "line 5.*not a real time"),
        (COUNTS + "0001-01-01T00:00:00Z,1\n", "line 5.*not a real time"),
        (COUNTS + "2025-03-14T13:01:00Z,9\n", "line 5 has the time of line 3"),
        (COUNTS + "1970-01-01 00:00,1\n", "line 5: '1970-01-01 00:00'.*400 days"),
        ("time,requests\n14 März 2025,1\n15 März 2025,1\n", "line 2.*is not a real time"),
        ('{"ts": 1}\n{"ts": 2} {"ts"\n[\n', "is not valid JSON at or before"),
        ('{"time": [1, 2], "requests": [1, 2]}', "record 1.*not a real time"),
        (json.dumps({"completed": 200, "request_throughput": 3.5}), "vllm bench serve.*--profile"),
        (COUNTS.replace("requests", "Successful Requests per second mean"), "benchmark's result.*--profile"),
        (json.dumps({"status": "error", "errorType": "bad_data", "error": "parse"}), "error from Prometheus"),
        (json.dumps({"data": {"resultType": "matrix", "result": []}}), "no series"),
        (json.dumps({"data": {"resultType": "vector", "result": [{"value": [1, "2"]}]}}), "query_range"),
        (gzip.compress(COUNTS.encode(), mtime=0)[:-9], "unfinished compressed"),
        ("<!DOCTYPE html>\n<p>Sign in</p>\n", "not a table.*begins '<!DOCTYPE'"),
        ("time requests\n2025-03-14T13:00 1\n", "not a table.*separated by commas"),
        (random.Random(0).randbytes(2000), "not text"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_refusal_names_the_file_and_the_cause(read, content, said):
    with pytest.raises(Refusal, match=rf"^1\.csv.*{said}"):
        read(content)


@pytest.mark.parametrize(
    ("hints", "said"),
    [
        ({"time_zone": "Mars/Olympus"}, "not a time zone"),
        ({"time_column": "when"}, "no column 'when'"),
        ({"series": ("pod=a",)}, "matches --series"),
        ({"means": (("pods", Gauge.READY),)}, "no column 'pods'"),
    ],
)
def test_a_flag_that_fits_nothing_is_refused(read, hints, said):
    with pytest.raises(Refusal, match=said):
        read(COUNTS, **hints)


def test_a_folder_and_a_missing_file_are_refused(tmp_path):
    with pytest.raises(Refusal, match="folder"):
        read_traffic([tmp_path])
    with pytest.raises(Refusal, match="no file"):
        read_traffic([tmp_path / "none.csv"])


def test_among_other_files_one_may_be_empty_but_not_unreadable(read):
    assert read(COUNTS, "", "[]", 'sep=,\n"Time","requests"\n,\n(0 rows)\n').total == 6
    with pytest.raises(Refusal, match=r"2\.csv is not a table"):
        read(COUNTS, "502 Bad Gateway\n")


def test_dated_and_undated_files_do_not_mix(read):
    with pytest.raises(Refusal, match=r"1\.csv has dates and 2\.csv has none"):
        read(COUNTS, "t_s,requests\n0,1\n60,1\n")


def test_line_numbers_hold_far_into_a_file(read, small_sample):
    text = "Title\nts_s,prompt_tokens,prompt\n" + '1.5,1,"two\nlines"\n' * 500 + "2,some,\n"
    with pytest.raises(Refusal, match="line 1003: 'some'"):
        read(text)


def test_flags_become_hints():
    parser = ArgumentParser()
    add_hints(parser)

    def hints(flags):
        return hints_in(vars(parser.parse_args(flags.split())), time_zone="Asia/Tokyo")

    assert hints("") == Hints(time_zone="Asia/Tokyo")
    assert hints(
        "--means rate --means up{a=b}=READY --month-first --decimal comma --time-marks start --time-zone UTC"
    ) == Hints(
        means=((None, TrafficKind.RATE), ("up{a=b}", Gauge.READY)),
        day_first=False,
        decimal=",",
        time_ends=False,
    )
