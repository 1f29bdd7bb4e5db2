import gzip
import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fleetops.errors import Refusal
from fleetops.sizing.importers import request_log
from fleetops.sizing.importers.hints import TrafficKind
from fleetops.sizing.traffic.trace import Gauge
from tests.support.traffic_files import START, assert_same, log_at

NAN = np.nan
HOUR, DAY = 3600, 86400


def records(count, seed=0):
    draw = random.Random(seed)
    return [
        {
            "timestamp": round(START.timestamp() + draw.uniform(0, 600), 1),
            "prompt_tokens": draw.randint(1, 5000),
            "latency_ms": draw.randint(1, 9000),
        }
        for _ in range(count)
    ]


def as_csv(rows):
    return "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_log_gives_each_request_and_counts_by_the_second(read):
    trace = read(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2025-03-14 13:00:02.2500000,30,3\n2025-03-14 13:00:00.5,10,1\n2025-03-14 13:00:02.75,50,\n"
    )
    assert (trace.start, trace.step_s, trace.dated, trace.complete) == (START.timestamp(), 1, True, True)
    assert_array_equal(trace.counts, [1, 0, 2])
    assert_array_equal(trace.requests.arrived_s, [0.5, 2.25, 2.75])
    assert_array_equal(trace.requests.output_tokens, [1, 3, NAN])
    assert_array_equal(trace.gauges[Gauge.PROMPT_TOKENS], [10, NAN, 40])
    assert "1.csv as the Azure LLM inference trace: 3 requests over 3 s" in trace.notes[0]


@pytest.mark.parametrize(
    "saved",
    [
        as_lines,
        json.dumps,
        lambda rows: json.dumps(rows[:99]) + "\n" + json.dumps(rows[99:]),
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: json.dumps({"exported_at": 5, "timestamp": 5, "data": rows}),
        lambda rows: as_lines([{name: str(value) for name, value in row.items()} for row in rows]),
        lambda rows: as_lines([row | {"events": [{"ts": 1}, {"ts": 2}]} for row in rows]),
        lambda rows: as_lines(rows).replace("\n", "\r\n\r\n"),
        lambda rows: json.dumps({"start_time": 1741957200, "end_time": 1741958000, "results": rows}),
        lambda rows: json.dumps({"hits": {"total": 5, "hits": [{"_source": row} for row in rows]}}),
        lambda rows: gzip.compress(as_lines(rows).encode()),
        lambda rows: gzip.compress(as_csv(rows).encode()),
        lambda rows: as_csv([row | {"prompt": '"Hello,\n""you"""'} for row in rows]),
        lambda rows: as_csv(rows[:99]) + as_csv(rows[99:]),
        lambda rows: as_csv(rows) + "17419",
    ],
)
def test_every_format_gives_the_same_log(read, small_sample, saved):
    rows = records(300)
    assert_same(read(saved(rows)), read(as_csv(rows)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("max_kept", [10_000, 500])
def test_neither_order_nor_splitting_changes_a_log(read, small_sample, monkeypatch, seed, max_kept):
    monkeypatch.setattr(request_log, "MAX_KEPT", max_kept)
    monkeypatch.setattr(request_log, "SAMPLE", 200)
    rows = records(1500, seed)
    whole = read(as_csv(sorted(rows, key=lambda row: row["timestamp"])))
    cut = random.Random(seed).randrange(1, 1500)
    assert_same(read(as_lines(rows[cut:]), as_csv(rows[:cut])), whole)
    assert whole.total == 1500
    assert (whole.complete, len(whole.requests)) == ((True, 1500) if max_kept > 1500 else (False, 200))
    assert whole.requests.arrived_s.mean() == pytest.approx(300, abs=45)


def test_nested_keys_and_those_that_turn_up_late_are_read(read, small_sample):
    rows = records(200)
    rows[-1]["usage"] = {"completion_tokens": 7}
    assert np.nansum(read(as_lines(rows)).requests.output_tokens) == 7


@pytest.mark.parametrize(
    ("header", "hints", "last_s"),
    [
        ("arrival (s),prompt_tokens,output_tokens", {}, 2500),
        ("arrival_ms,prompt_tokens,output_tokens", {}, 2.5),
        ("timestamp,prompt_tokens,output_tokens", {"time_unit": "ms"}, 2.5),
    ],
)
def test_times_without_dates_are_in_the_unit_that_is_named(read, header, hints, last_s):
    trace = read(f"{header}\n0,1,1\n701,1,1\n2500,1,1\n", **hints)
    assert (trace.dated, trace.start, trace.requests.arrived_s[-1]) == (False, 0, last_s)


def test_queue_times_give_the_late_share_and_the_service_time(read):
    trace = read("ts_s,queue_ms,latency_s\n0.1,500,2\n0.2,3000,4\n1.5,0,1\n", queue_target_s=2)
    assert_array_equal(trace.gauges[Gauge.LATE_SHARE], [0.5, 0])
    assert_array_equal(trace.requests.service_s, [1.5, 1, 1])


def test_an_end_time_gives_the_latency_or_the_arrival(read):
    both = read("started_at,finished_at\n1700000000.5,1700000003\n1700000001.2,\n")
    assert_allclose(both.requests.service_s, [2.5, NAN])
    assert read("finished_at,latency_s,id\n1700000010.5,10,a\n1700000003,2,b\n").start == 1700000000


def test_a_failed_request_is_counted_without_its_size(read):
    trace = read("ts_s,status,latency_ms\n0.5,200,8000\n1.7,429,2\n2.1,499,6000\n")
    assert_array_equal(trace.requests.service_s, [8, NAN, 6])


def test_a_log_to_the_minute_is_not_taken_for_bursts(read):
    trace = read(log_at([0, 0, 0, 60, 180, 180]))
    assert (trace.step_s, trace.complete) == (60, False)
    assert_array_equal(trace.counts, [3, 1, 0, 2])


def test_a_log_with_a_count_in_each_row_is_not_taken_for_a_series(read):
    text = "time_s,requests\n1.2,1\n1.9,1\n9.9,1\n10.1,1\n13,1\n"
    with pytest.raises(Refusal, match=r"uneven times.*--means requests"):
        read(text)
    assert read(text, means=((None, TrafficKind.REQUESTS),)).total == 5


def test_rows_can_be_chosen_by_a_label(read):
    assert read("ts_s,model,prompt_tokens\n0,A,1\n1,b,1\n3,a,1\n", series=("model=a",)).total == 2


def test_a_quiet_night_is_zero(read):
    trace = read(log_at([0.5, 70, 14 * HOUR, 14 * HOUR + 9]))
    assert trace.known_s == trace.span_s


def test_silence_that_cuts_into_busy_traffic_is_a_gap(read):
    busy = np.arange(0, 600, 0.5)
    trace = read(log_at([*busy, *(busy + 2 * HOUR)]))
    assert (trace.known_s, trace.total) == (1200, 2400)
    assert "missing data" in trace.notes[-1]


def test_a_day_that_no_file_covers_is_a_gap(read):
    trace = read(log_at([0.5, HOUR]), log_at([2 * DAY, 2 * DAY + HOUR]))
    assert trace.known_s == 2 * (HOUR + 1)


AT = 1_750_000_000.5
# A request that waited 40 s, had its first token after 41 s, and its 101st and last after 45 s.
TIMED = [
    {"queue_s": 40, "ttft_s": 41, "latency_s": 45},
    {"queue_time_ms": 40_000, "ttft_ms": 41_000, "e2e_ms": 45_000},
    {"wait": "40 s", "ttft": "41s", "finish_time": AT + 45},
    {"wait_ms": 40_000, "time_to_first_token_ms": 41_000, "latency": 45_000, "finish_time": AT + 45},
    {"Time in queue (s)": 40, "TTFT (s)": 41, "TPOT (ms)": 40},
    {"queue_s": 40, "first_token_time_s": 41, "mean_itl_ms": 40, "duration_s": 45},
    {"queue_s": 40, "ttft_s": 41, "generation_time_s": 4},
    {"queue_s": 40, "prefill_time_s": 1, "decode_time_s": 4},
    {"service_s": 5, "latency_s": 45, "first_token_latency_s": 41},
    # Its first token is counted from when the wait ended.
    {"queue_s": 40, "ttft_s": 1, "service_s": 5},
    {"first_scheduled_time": AT + 40, "first_token_time": AT + 41, "last_token_time": AT + 45},
    {"started_at": AT + 40, "first_token_at": "2025-06-15T15:07:21.5Z", "finished_at": AT + 45},
    {"queued_ts": 900, "scheduled_ts": 940, "first_token_ts": 941, "last_token_ts": 945},
]


@pytest.mark.parametrize("times", TIMED)
@pytest.mark.parametrize("saved", [as_csv, as_lines])
def test_a_requests_times_are_read_from_durations_or_moments(read, times, saved):
    trace = read(saved([{"arrival_time": AT, "input_toks": 80, "output_toks": 101} | times]))
    requests = trace.requests
    assert (trace.start + requests.arrived_s[0], requests.prompt_tokens[0]) == (AT, 80)
    assert_allclose([requests.queue_s, requests.first_token_s, requests.service_s], [[40], [41], [5]])
    assert_allclose([trace.gauges[Gauge.ITL], trace.gauges[Gauge.LATE_SHARE]], [[0.04], [1]])


def test_a_queued_moment_before_the_start_is_the_arrival(read):
    trace = read(f"queued_at,started_at,finished_at\n{AT},{AT + 2},{AT + 5}\n")
    requests = trace.requests
    assert (trace.start + requests.arrived_s[0], requests.queue_s[0], requests.service_s[0]) == (AT, 2, 3)


def test_with_no_queue_time_the_service_time_includes_the_wait(read):
    requests = read("ts_s,id,queue_s,ttft_s,latency_s\n0.5,a,1,2,5\n1.7,b,,0,6\n").requests
    assert_array_equal(
        [requests.queue_s, requests.first_token_s, requests.service_s], [[1, NAN], [2, NAN], [4, 6]]
    )


@pytest.mark.parametrize(
    "usage",
    [
        lambda cached: {"prompt_tokens": 100 + cached, "prompt_tokens_details": {"cached_tokens": cached}},
        lambda cached: {"prompt_tokens": 100 + cached, "cache_read_input_tokens": cached},
        lambda cached: {"input_tokens": 100 + cached, "input_tokens_details": {"cached_tokens": cached}},
        lambda cached: {
            "input_tokens": 70,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 30,
        },
    ],
)
def test_cached_tokens_are_a_part_of_the_prompt(read, usage):
    trace = read(as_lines([{"created": AT, "usage": usage(cached)} for cached in (0, 800)]))
    assert_array_equal([trace.requests.prompt_tokens, trace.requests.cached_tokens], [[100, 900], [0, 800]])
    assert_allclose(trace.gauges[Gauge.CACHED_SHARE], [0.8])


@pytest.mark.parametrize("column", ["rate_rps", "trial"])
def test_runs_that_each_begin_at_zero_are_not_added_up(read, column):
    rows = [
        {column: run, "arrival_s": (at + 0.5) / run, "prompt_tokens": 9}
        for run in (1, 2)
        for at in range(20 * run)
    ]
    with pytest.raises(Refusal, match=f"several runs.*'2' \\(40\\), '1'.*--series {column}=1"):
        read(as_csv(rows))
    assert read(as_csv(rows), series=(f"{column}=2",)).total == 40
    in_turn = [row | {"arrival_s": row["arrival_s"] + 20 * row[column]} for row in rows]
    assert read(as_csv(in_turn)).total == 60


def test_bursts_at_round_seconds_stay_bursts(read):
    times_s = np.arange(0, 50, 10).repeat(12)
    trace = read(log_at(times_s))
    assert trace.complete
    assert_array_equal(trace.requests.arrived_s, times_s)


def test_a_steady_log_to_the_second_is_not_taken_for_bursts(read):
    trace = read(log_at(np.arange(20).repeat(12)))
    assert_array_equal(np.bincount(trace.requests.arrived_s.astype(int)), trace.counts)
    assert len(np.unique(trace.requests.arrived_s)) == 240
    assert "only to the second" in trace.notes[-1]


def test_a_logs_level_is_no_run_of_a_benchmark(read):
    rows = (f"{0.73 * row:.2f},{'WARN' if row % 4 else 'INFO'},2500" for row in range(100))
    assert read("\n".join(["time_s,level,latency_ms", *rows])).total == 100
