"""Fuzz targets for traffic files, profile files and Prometheus responses."""

import gzip
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx2
import numpy as np

from benchmarks.fuzzing.target import Target
from fleetops.errors import Refusal
from fleetops.sizing.decided import DecidedTerms
from fleetops.sizing.importers import Hints, names, read_traffic
from fleetops.sizing.importers.csv_files import header_in
from fleetops.sizing.importers.dates import parse_date, zone_in
from fleetops.sizing.importers.numbers import parse_number
from fleetops.sizing.performance.engine_model import EngineModel
from fleetops.sizing.performance.profiles import document_of, read_profile
from fleetops.sizing.performance.steady_state import latency_s
from fleetops.sizing.prometheus import engines, readings
from fleetops.sizing.prometheus.client import PrometheusClient
from fleetops.sizing.prometheus.scrapes import Grid, interval_of
from fleetops.sizing.traffic.trace import Floats

HINTS = [Hints(), Hints("Europe/Berlin", duration_units=((None, "s"),), time_unit="s", day_first=True)]


@contextmanager
def saved(data: bytes) -> Iterator[list[Path]]:
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        yield [Path(file.name)]


def check_traffic(data: bytes) -> None:
    with saved(data) as paths, suppress(Refusal):
        trace = read_traffic(paths, HINTS[len(data) % 2])
        for values in (trace.counts, *trace.gauges.values()):
            assert len(values) == len(trace.counts) > 0
            assert not (np.isinf(values) | (values < 0)).any()
        assert np.isfinite(trace.start)
        assert (np.diff(trace.requests.arrived_s, prepend=0) >= 0).all()
        assert not trace.complete or abs(trace.total - len(trace.requests)) < 0.01
        " ".join(trace.notes).encode()


def check_cells(data: bytes) -> None:
    """What fleetops parses itself, without the database, which takes a thousand times as long."""
    text = data.decode(errors="replace")
    header_in(text)
    for cell in text.split("|"):
        for day_first in (None, True, False):
            assert np.isfinite((parse_date(cell, day_first) or (0,))[0])
        for mark, scale in product(".,", (None, 1e-3)):
            try:
                parse_number(cell, mark, scale, duration=not scale)
            except ValueError as error:
                if not str(error).startswith(("is not a number", "has no unit")):
                    raise
        for understand in (names.kind_of, names.moment_of, names.unit_s, names.window_s, zone_in):
            understand(cell[: names.LONGEST])


def check_profile(data: bytes) -> None:
    try:
        with saved(data) as paths:
            model = read_profile(paths)
    except Refusal:
        return
    " ".join(model.assumptions).encode()
    assert np.isfinite(latency_s(model, np.array([1.0, 4096.0]))).all()
    with saved(json.dumps(document_of(model), allow_nan=False).encode()) as paths:
        assert asdict(read_profile(paths)) == asdict(model)


def _decided(moments: Floats) -> DecidedTerms:
    return DecidedTerms(*(np.ones_like(moments) for _ in DecidedTerms._fields))


def check_scrapes(data: bytes) -> None:
    """Every query gets this answer, and nothing is sent anywhere."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=data))
    with httpx2.Client(transport=transport) as client, suppress(Refusal):
        server = PrometheusClient(client, "http://127.0.0.1", {})
        if running := server.scraped(engines.VLLM.running, 0, 1200):
            grid = Grid(np.arange(1000.0, 1100, 20), interval_of(running))
            for values in readings.read_engines(server, "", grid, running, _decided, {}).series.values():
                assert not np.isinf(values).any()


def matrix(*labels: dict[str, str]) -> bytes:
    values = [[1000 + 15 * n, str(value)] for n, value in enumerate([1, 4, 9, 2, 5])]
    result = [{"metric": {"__name__": engines.VLLM.running} | each, "values": values} for each in labels]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}}).encode()


def benchmark(concurrency: int) -> bytes:
    counts = {"completed": 100, "total_input_tokens": 100_000, "total_output_tokens": 10_000, "replicas": 1}
    times = {
        "duration": 230 / concurrency,
        "mean_ttft_ms": 120,
        "mean_tpot_ms": 20 + concurrency,
        "median_itl_ms": 20,
    }
    return json.dumps({"model_id": "m"} | counts | times).encode()


TABLES = [
    b"time,requests,ready,cold_start_s,prompt_tokens\n"
    + b"".join(b"2025-03-30T01:0%d:00+01:00,%d,2,70,900\n" % (n, 5 + n) for n in range(4)),
    b"day;hour;requests_total\n0;22;5\n0;23;6,5\n1;0;1.007\nTotal;;18\n",
    b"start,end,queue_ms\n26.10.2025 02:30:01,26.10.2025 02:30:02,5\n26.10.2025 02:00:09,,7\n",
    b'# a title\n"Time (UTC+2)"\tpod\t"increase(requests_total[5m])"\n3 Mar 2025 1:00 pm\ta\t1k\n'
    b"3 Mar 2025 1:00 pm\tall\t2\n3 Mar 2025 1:05 pm\ta\tNaN\n3 Mar 2025 1:10 pm\ta\t3\n",
    b"1741957200,5\n1741957260,6\n",
    b"datetime|latency|tokens_in\n45730.5|2 s|10\n45730.51|30 ms|-1\n45739.7|1|5\n",
    b"timestamp,req/s,running\n03/04/2025 10:00,1.5,3\n03/04/2025 10:01,2,4\n13/04/2025 10:02,2,4\n",
    b'::1 - - [02/Mar/2026:09:00:01 +0100] "POST /v1/completions HTTP/1.1" 200 9 "-" "a" 0.250\n' * 2,
    b"Id,m1\nFull label,AWS/ELB RequestCount Sum 60\nLabel,n\n2026/03/02 10:00:00,8\n2026/03/02 10:01:00,7",
]
CELLS = [
    b"Mar 14 2025 1:05:07,2 PM GMT+0100 (CET)|02/Mar/2026:09:00:01 -0500|20250314T1300Z|3/14/25 24:00 PST",
    b"1.234,5 ms|-1'250.5e3|1.20K req/s|12 %|Time (UTC+2)|Time [Asia/Tokyo]|increase(requests_total[1h5m])",
]
RECORDS = [
    b'{"MetricDataResults": [{"Label": "Invocations", '
    b'"Timestamps": [1741957200, 1741957260], "Values": [1, 2]}]}',
    b'{"data": [{"start_time": 1741957200, "end_time": 1741957260, "results": [{"num_model_requests": 5}]}]}',
    b'{"benchmarks": [{"requests": {"errored": [{"type_": "a", "start_time": 2e9, "request_latency": 1}]}}]}',
    b'{"ts": 1741957200.5, "usage": {"prompt_tokens": 5}}\n{"ts": 1741957203, "latency": 2}\n',
    b'{"data": [{"finished": "2025-03-14T13:00:00Z", "duration_ms": 5, "output_tokens": 9}]}',
    matrix({"__name__": "requests_total", "pod": "a"}, {"__name__": "vllm:num_requests_running"}),
]
PROFILE = json.dumps(
    document_of(
        EngineModel(
            0.02, 1e-4, 1e-4, 1e-7, prompt_tokens=500, output_tokens=100, slots=4, assumptions=("So.",)
        )
    )
).encode()
RESULT_TABLES = [
    b"Name,Successful Requests,Incomplete Requests,Successful Requests per second mean,"
    b"Successful Request latency mean,Successful Prompt token count mean,Successful Output token count mean,"
    b"Successful Time to first token ms mean\nconstant@5.00,1490,10,4.9,2.05,1000,101,50\n",
    b"Metric,avg,std\nInput Sequence Length (tokens),1000,0\nOutput Sequence Length (tokens),101,9\n"
    b"Request Latency (ms),2050,10\n\nMetric,Value\nBenchmark Duration (sec),205\nRequest Count,1000\n",
]
TARGETS = {
    "table": Target(
        check_traffic, [*TABLES, gzip.compress(TABLES[0], mtime=0), TABLES[1].decode().encode("utf-16")]
    ),
    "cells": Target(check_cells, CELLS),
    "records": Target(check_traffic, RECORDS),
    "profile": Target(check_profile, [PROFILE, benchmark(8), benchmark(1) + benchmark(16), *RESULT_TABLES]),
    "scrapes": Target(check_scrapes, [matrix({"le": "0.5", "model_name": "m", "pod": "a"}, {"le": "+Inf"})]),
}
