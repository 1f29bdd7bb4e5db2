import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.fuzzing.caps import time_capped
from fleetops.errors import Refusal
from fleetops.sizing.importers.hints import TrafficKind
from fleetops.sizing.traffic.trace import Gauge
from tests.support.traffic_files import START, assert_same, log_at, table

NAN = np.nan
AT = START.timestamp()


def prometheus(*series, **extra):
    result = [
        {"metric": labels, "values": [[AT + 60 * n, str(value)] for n, value in enumerate(values)]}
        for labels, values in series
    ]
    return json.dumps({"status": "success", **extra, "data": {"resultType": "matrix", "result": result}})


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("requests", [60, 120, 90]),
        ("Request Count", [60, 120, 90]),
        ("rate_rps", [1, 2, 1.5]),
        ("requests/s", [1, 2, 1.5]),
        ("req/s", [1, 2, 1.5]),
        ("Requests", ["1 ops/s", "2 ops/s", "1.5 ops/s"]),
        ("llama (req/s)", [1, 2, 1.5]),
        ("llama", ["1 req/s", "2 req/s", "1.50 req/s"]),
        ("requests", ["60 req/min", "120 req/min", "90 req/min"]),
        ("rpm", [60, 120, 90]),
        ("sum(rate(vllm:request_success_total[5m]))", [1, 2, 1.5]),
        ("sum(increase(http_requests_total[5m]))", [300, 600, 450]),
        ("requests_total", [1000, 1060, 1180, 90]),
    ],
)
def test_counts_rates_and_counters_give_the_same_traffic(read, name, cells):
    trace = read(table(f"time,{name}", cells))
    assert trace.step_s == 60
    assert_allclose(trace.counts, [60, 120, 90])


def test_a_time_begins_its_interval_unless_it_is_from_prometheus_or_said_to_end_it(read):
    assert read(table("time,requests", [1, 2])).start == AT
    assert read(table("time,requests", [1, 2]), time_ends=True).start == AT - 60
    assert read(table("time,rate(http_requests_total[1m])", [1, 2])).start == AT - 60


def test_a_day_and_an_hour_make_a_time(read):
    trace = read("day,hour,requests\n0,22,5\n0,23,0\n1,0,7\n")
    assert (trace.dated, trace.step_s, list(trace.counts)) == (False, 3600, [5, 0, 7])


def test_empty_cells_and_missing_rows_are_gaps(read):
    lines = table("time,requests", [1, None, 3, 0, 5, 6, "NaN", 8, 9]).splitlines(keepends=True)
    trace = read("".join(lines[:5] + lines[6:]))
    assert_array_equal(trace.counts, [1, NAN, 3, 0, NAN, 6, NAN, 8, 9])
    assert "Gaps" in trace.notes[-1]


def test_gauges_come_with_traffic_and_what_is_left_out_is_named(read):
    header = "time,requests,ready_replicas,queue_time_ms,cold_start_s,late_share,errors"
    trace = read(table(header, [5, 6, 7], [2, 2, 3], [10, -1, 30], [None, None, 70], ["5%", 0, 0], [1, 1, 1]))
    assert_array_equal(trace.gauges[Gauge.READY], [2, 2, 3])
    assert_array_equal(trace.gauges[Gauge.QUEUE_TIME], [0.01, NAN, 0.03])
    assert_array_equal(trace.gauges[Gauge.COLD_START], [NAN, NAN, 70])
    assert_array_equal(trace.gauges[Gauge.LATE_SHARE], [0.05, 0, 0])
    assert "Not used: 'errors'." in trace.notes


def test_gauges_alone_leave_the_traffic_unknown(read):
    assert read(table("time,ready", [1, 2, 3])).known_s == 0


def test_means_over_series_are_weighted_by_their_requests(read):
    header = "time,model,requests,mean_latency_s"
    trace = read(table(header, "aa", [90, 90], [1, 1]) + table("", "bb", [10, 10], [11, 11]))
    assert_allclose(trace.gauges[Gauge.LATENCY], [2, 2], rtol=1e-3)


@pytest.mark.parametrize("label", ["model", "team", "shard"])
def test_rows_that_share_a_time_and_differ_in_a_label_add_up(read, small_sample, label):
    first, second = ("0", "1") if label == "shard" else "ab"
    text = table(f"time,{label},requests", [first] * 30, [5] * 30) + table("", [second] * 30, [5] * 30)
    assert_array_equal(read(text).counts, [10] * 30)


def test_series_that_are_scraped_in_turn_add_up(read):
    text = table("time,backend,rps", "aaaa", [10] * 4) + table("", "bbbb", [10] * 4, after_s=30)
    assert read(text).counts.max() == 1200


def test_an_intervals_end_gives_its_length(read):
    trace = read("start_time,end_time,requests\n2025-03-14 13:00:00,2025-03-14 13:59:59,7\n")
    assert (trace.start, trace.step_s, trace.total) == (AT, 3600, 7)


def test_a_minimum_is_not_taken_for_minutes_or_for_the_mean(read):
    trace = read(table("time,requests,latency_min,latency_max", [9, 8], [0.4, 0.4], [5, 5]))
    assert not trace.gauges
    assert "Not used: 'latency_min', 'latency_max'." in trace.notes


def test_columns_with_different_steps_keep_their_own(read):
    trace = read(table("time,rps,ready", [2, None, None, None] * 12, [1, 1, 3, 3] * 12, step_s=15))
    assert_array_equal(trace.counts, [120] * 12)
    assert_array_equal(trace.gauges[Gauge.READY], [2] * 12)


def test_a_rare_series_adds_only_where_it_has_values(read):
    errors = table("", [500] * 3, [1] * 3, step_s=180)
    trace = read(table("time,status,requests", [200] * 7, [10] * 7) + errors)
    assert_array_equal(trace.counts, [11, 10, 10, 11, 10, 10, 11])


def test_grafanas_export_for_excel_adds_up_its_series(read):
    name = '"rate(http_requests_total{{pod=""{}""}}[1m])"'.format
    text = "\ufeffsep=,\r\n" + table(f'"Time",{name("a")},{name("b")}', [1, 2], [3, "undefined"])
    assert_array_equal(read(text).counts, [240, 120])
    assert_array_equal(read(text, series=("pod=a",)).counts, [60, 120])


def test_each_of_prometheus_counters_restarts_by_itself(read):
    name = {"__name__": "vllm:request_success_total"}
    trace = read(prometheus((name | {"pod": "a"}, [100, 110, 5]), (name | {"pod": "b"}, [7, 8, 10])))
    assert (trace.start, list(trace.counts)) == (AT, [11, 7])


def test_a_series_that_is_not_traffic_is_described_and_can_be_named(read):
    text = prometheus(
        ({"mode": "idle"}, [0.5, 0.75]), ({"mode": "user"}, [1, 2]), query="rate(cpu_total[5m])"
    )
    with pytest.raises(Refusal, match=r"2 series .*mode=idle}' \('0.5', '0.75'\).*--means.*--series"):
        read(text)
    assert_array_equal(read(text, means=((None, TrafficKind.RATE),), series=("mode=user",)).counts, [60, 120])


def test_unlike_columns_are_not_added_up(read):
    text = table("timestamp, utilization.gpu [%], memory.used [MiB]", [" 5 %", " 9 %"], [" 1 MiB", " 7 MiB"])
    with pytest.raises(Refusal, match=r"'utilization.gpu \[%\]' \('5 %', '9 %'\).*COLUMN=KIND"):
        read(text, means=((None, TrafficKind.RATE),))
    assert list(read(text, means=(("memory.used", Gauge.READY),)).gauges[Gauge.READY]) == [1, 7]


def test_files_add_up_and_an_overlap_is_noted(read):
    trace = read(table("time,requests", [1, 2, 3]), table("time,rps", [1, 1], after_s=120))
    assert_array_equal(trace.counts, [1, 2, 63, 60])
    assert "overlap by 1 min" in trace.notes[-1]


def test_a_copy_of_a_file_counts_once(read):
    text = table("time,requests", [1, 2, 3])
    assert_same(read(text, text), read(text))


def test_a_log_stays_whole_beside_a_file_of_gauges(read):
    trace = read(log_at([1.5, 127]), table("time,ready", [1, 2, 3]))
    assert (trace.start, trace.complete, list(trace.requests.arrived_s)) == (AT, True, [1.5, 127])
    assert_array_equal(trace.gauges[Gauge.READY][::60], [1, 2, 3])


@pytest.mark.parametrize("seed", range(10))
def test_no_request_is_lost_or_made_up_when_a_log_joins_counts(read, seed):
    draw = random.Random(seed)
    counts = [draw.randrange(100) for _ in range(20)]
    arrivals = [draw.uniform(-3000, 9000) for _ in range(50)]
    trace = read(table("time,requests", counts, step_s=draw.choice([15, 60, 600])), log_at(arrivals))
    assert trace.total == pytest.approx(sum(counts) + 50)
    assert 0 <= trace.requests.arrived_s.min() <= trace.requests.arrived_s.max() < trace.span_s


def test_days_of_23_hours_keep_their_counts(read):
    trace = read("date,requests\n2025-03-29,24\n2025-03-30,46\n2025-03-31,72\n", time_zone="Europe/Berlin")
    assert_allclose(trace.counts, [1] * 24 + [2] * 23 + [3] * 24)


@pytest.mark.parametrize("order", [1, -1])
def test_the_hour_that_comes_twice_is_kept_apart(read, order):
    times = ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"]
    lines = [f"2025-10-26 {time},{5 - n}\n" for n, time in enumerate(times)]
    trace = read("time,requests\n" + "".join(lines[::order]), time_zone="Europe/Berlin")
    assert_array_equal(trace.counts, range(5, -1, -1))


@pytest.mark.parametrize("label", ["Total", "ALL", "Grand total"])
def test_rows_labelled_as_totals_do_not_count_twice(read, label):
    parts = table("time,model,requests", ["a"] * 2, [1, 2]) + table("", ["b"] * 2, [10, 20])
    totals = table("", [label] * 2, [11, 22])
    assert_array_equal((trace := read(parts + totals)).counts, [11, 22])
    assert f"Rows left out: 2 with a total ({label.lower()!r})." in trace.notes
    assert_array_equal(read(parts + totals, series=(f"model={label}",)).counts, [11, 22])


@pytest.mark.parametrize("unit_in_cells", [True, False])
@pytest.mark.parametrize(
    "rates",
    [
        {"llama": 1, "qwen": 2},
        {"llama": 1, "qwen": 2, "Total": 3},
        {"llama": 1, "qwen": 2, "errors": 1, "peak": 9},
        {"errors": 1, "llama": 1, "requests": 3},
    ],
)
def test_columns_of_rates_add_up_without_their_total_or_errors(read, rates, unit_in_cells):
    header = ",".join(["time", *(name + " (req/s)" * (not unit_in_cells) for name in rates)])
    columns = [[f"{rate}{' req/s' * unit_in_cells}"] * 2 for rate in rates.values()]
    assert_array_equal(read(table(header, *columns)).counts, [180, 180])


def test_tokens_at_even_intervals_are_not_taken_for_single_requests(read):
    text = table("time,n,prompt_tokens", [10, 40, 30], [1000, 4400, 2700])
    with pytest.raises(Refusal, match=r"evenly spaced.*--means requests.*COLUMN=count"):
        read(text)
    assert read(text, means=((None, TrafficKind.REQUESTS),)).total == 3
    assert read(text, means=((None, TrafficKind.COUNT),), token_totals=True).total == 80
    assert read(text, means=(("n", TrafficKind.COUNT),), token_totals=True).total == 80
    assert read(table("time,ready,prompt_tokens", [1, 2, 3], [9, 9, 9])).known_s == 0


def test_series_that_lie_one_below_another_are_named(read):
    text = table("time,metric,value", ["requests"] * 2, [1, 2]) + table("", ["latency"] * 2, [9, 9])
    with pytest.raises(Refusal, match=r"'requests', 'latency'\) add up, unless --series metric=VALUE"):
        read(text)
    assert read(text, means=((None, TrafficKind.COUNT),), series=("metric=requests",)).total == 3


@pytest.mark.parametrize("name", ["No. of requests", "# of requests", "Sum of Requests", "Count of calls"])
def test_a_spreadsheets_name_for_a_count_needs_no_flag(read, name):
    assert read(f"time,{name}\n2026-03-01T00:00Z,5\n2026-03-01T01:00Z,7\n").total == 12


def test_a_short_series_for_each_of_many_pods_is_read_in_good_time(read):
    rows = "".join(f"{1000 * pod + second},pod{pod},1\n" for pod in range(1000) for second in range(3))
    with time_capped(3):
        assert read("t_s,pod,requests\n" + rows).total == 3000
