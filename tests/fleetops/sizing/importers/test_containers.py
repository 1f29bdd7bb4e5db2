"""Compressed files, workbooks and Parquet, and small files that would take gigabytes or hours."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile
from datetime import timedelta

import duckdb
import openpyxl
import pytest

from fleetops.errors import Refusal
from fleetops.sizing.importers import database, unpack
from tests.support.traffic_files import START, assert_same, log_at

TIMES = [START.replace(tzinfo=None) + timedelta(seconds=1.25 * n) for n in range(9)]
ROWS = [["timestamp", "usage.prompt_tokens", "latency_s"], *([at, 1000 + at.second, 1.234] for at in TIMES)]
CSV = "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def parquet(tmp_path, query):
    duckdb.connect().execute(f"COPY ({query}) TO '{tmp_path}/made' (FORMAT parquet, COMPRESSION zstd)")
    return (tmp_path / "made").read_bytes()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_known_by_the_content(read, pack):
    assert_same(read(pack(CSV.encode("utf-16"))), read(CSV))


def test_a_workbooks_one_sheet_of_traffic_is_found(read):
    trace = read(workbook(Notes=[["Exported by Kim"]], Empty=[], Log=[["March"], [], *ROWS]))
    assert_same(trace, read(CSV))
    assert "1.csv, sheet 'Log'" in trace.notes[0]


def test_several_sheets_of_traffic_are_asked_about(read):
    book = workbook(Monday=ROWS, Tuesday=ROWS[:4])
    with pytest.raises(Refusal, match=r"'Monday', 'Tuesday'.*--sheet"):
        read(book)
    assert read(book, sheet="tuesday").total == 3


def test_parquet_may_have_nested_columns(read, tmp_path):
    (tmp_path / "log").write_text(CSV)
    query = f"""SELECT timestamp, {{prompt_tokens: "usage.prompt_tokens"}} AS usage, latency_s, [1, 2] AS ids
        FROM read_csv('{tmp_path}/log')"""
    assert_same(read(parquet(tmp_path, query)), read(CSV))


def test_other_lines_between_json_records_are_counted(read):
    records = [json.dumps({"ts": 1750000000.5 + n}) for n in range(5)]
    trace = read("\n".join(["[info] starting", *records, records[0][:9]]))
    assert trace.total == 5
    assert "Rows left out: 2 with no valid JSON." in trace.notes


def test_the_limit_on_size_is_on_what_a_file_unpacks_to(read, monkeypatch, tmp_path):
    monkeypatch.setattr(unpack, "MAX_BYTES", 20_000)
    rows = "SELECT 1750000000 AS ts FROM range(100000)"
    for packed in (
        gzip.compress(log_at([1] * 2000).encode()),
        workbook(Log=ROWS * 80),
        parquet(tmp_path, rows),
    ):
        assert len(packed) < 20_000
        with pytest.raises(Refusal, match="2 GiB"):
            read(packed)


def test_a_read_that_takes_too_long_is_ended(read, monkeypatch):
    monkeypatch.setattr(database, "MAX_S", 0)
    with pytest.raises(Refusal, match="15 minutes"):
        read("timestamp\n" + "14 Mar 2025 13:00:01\n" * 3_000_000)


def rewritten(book, old, new):
    saved = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(book)) as source,
        zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return saved.getvalue()


WIDE = "t_s," + ",".join(f"requests{{pod={n}}}" for n in range(4000)) + "\n0" + ",1" * 4000 + "\n"
UNALIGNED = [
    {
        "metric": {"__name__": "requests_total", "pod": str(n)},
        "values": [[1.75e9 + n + 4000 * at, "1"] for at in range(9)],
    }
    for n in range(4000)
]
OUT_OF_PROPORTION = {
    "a name that splits into words in many ways": lambda: "time" + "datetime" * 40 + "x,requests\n1,1\n",
    "a long cell that is tried as a name": lambda: "{" * 200_000 + ",t\nx,1\nx,2\n",
    "a long cell that is tried as a total": lambda: "t_s,rps\n1,1\n2,1\n3" + "- " * 50_000 + "1 total y,1\n",
    "an hour of many digits": lambda: f"day,hour,requests\n1,{'9' * 5000},1\n",
    "short rows under a wide header": lambda: WIDE + "1,\n" * 200_000,
    "a key for each record": lambda: "".join(f'{{"ts": {n}, "key {n}": 1}}\n' for n in range(30_000)),
    "series that share no times": lambda: json.dumps({"resultType": "matrix", "result": UNALIGNED}),
    "deep JSON": lambda: '{"a":' * 500_000 + "1" + "}" * 500_000,
    "JSON of many small values": lambda: gzip.compress(b'{"data":[' + b"{}," * 20_000_000 + b"{}]}", 1),
    "one endless line": lambda: gzip.compress(b"ts,x\n1750000000,1\n1750000001," + b"x" * 2**28, 1),
    "a sheet of empty cells": lambda: rewritten(workbook(Log=ROWS), b'r="C10"', b'r="CA1048576"'),
    "a cell in a sheet's far corner": lambda: rewritten(workbook(Log=ROWS), b'r="C10"', b'r="XFD1048576"'),
}
READ = """import re, resource, sys, pathlib
from fleetops.errors import Refusal
from fleetops.sizing.importers import read_traffic
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try: read_traffic([pathlib.Path(sys.argv[1])])
except Refusal: print(re.search("VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the converter's memory")
@pytest.mark.parametrize("what", OUT_OF_PROPORTION)
def test_a_small_file_that_would_take_hours_or_gigabytes_is_refused(tmp_path, what):
    content = OUT_OF_PROPORTION[what]()
    (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    done = subprocess.run([sys.executable, "-c", READ, tmp_path / "file"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    assert int(done.stdout) < 2**20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the converter's memory")
def test_parquet_that_repeats_a_long_text_is_refused(read, tmp_path):
    small = parquet(tmp_path, "SELECT 1750000000 AS ts, repeat('x', 50000) AS prompt FROM range(50000)")
    assert len(small) < 2**20
    with pytest.raises(Refusal, match="over 2 GiB"):
        read(small)


@pytest.mark.slow
def test_json_at_its_stated_limits_is_read(read):
    values = [[1750000000 + 60 * n, str(3 * n)] for n in range(11_000)]
    result = [{"metric": {"__name__": "requests_total", "pod": str(n)}, "values": values} for n in range(128)]
    assert read(json.dumps({"data": {"resultType": "matrix", "result": result}})).total == 128 * 3 * 10_999
    record = json.dumps({"ts": 1750000000.5, "isl": 1, **dict.fromkeys("abcdefghij", 1)})
    assert read("[" + ",".join([record] * 1_500_000) + "]").total == 1_500_000


def test_an_interruption_is_not_blamed_on_the_file(read, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fleetops.sizing.importers.values.Values.parse", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read("t_s,rps\n0,1\n60,1\n")
