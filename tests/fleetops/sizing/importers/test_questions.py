"""What a table does not settle is asked, with the flag that answers it."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fleetops.errors import Refusal
from fleetops.sizing.importers.hints import Detail, Moment, TrafficKind
from fleetops.sizing.traffic.trace import Gauge
from tests.support.traffic_files import table

AT = 1_750_000_000


def log(header, cells, count=30):
    """`cells` gives a row's cells from its number and its arrival."""
    return "\n".join([header, *(",".join(map(str, cells(n, AT + 0.75 * n))) for n in range(count))])


@pytest.mark.parametrize("value", [0.02, 20, 120, 20_000])
@pytest.mark.parametrize("name", ["latency", "exec_time", "duration_min"])
def test_no_size_of_a_duration_shows_its_unit(read, name, value):
    text = log(f"timestamp,{name}", lambda n, at: (at, value))
    with pytest.raises(Refusal, match=rf"no unit: '{name}' \('{value}'\).*--duration-unit"):
        read(text)
    assert_allclose(read(text, duration_units=((None, "ms"),)).requests.service_s, value / 1000)


def test_each_duration_can_have_its_own_unit_or_be_ignored(read):
    text = log("timestamp,latency,ttft,wait", lambda n, at: (at, 6, 300, 7))
    with pytest.raises(Refusal, match=r"'ttft'.*'latency'"):
        read(text)
    trace = read(text, duration_units=((None, "s"), ("ttft", "ms")), means=(("wait", Detail.IGNORE),))
    assert (trace.requests.service_s[0], trace.requests.first_token_s[0]) == (6, 0.3)
    assert "'latency' as latency (s); 'ttft' as time to first token (ms)" in trace.notes[1]


def test_a_duration_that_first_appears_late_is_asked_about(read, small_sample):
    with pytest.raises(Refusal, match=r"line 31: '5' in 'wait' has no unit"):
        read(log("timestamp,prompt_tokens,wait", lambda n, at: (at, 9, 5 if n == 29 else 0)))


@pytest.mark.parametrize(
    "header", ["timestamp,prompt_tokens,output_tokens", "timestamp,input_length,output_length"]
)
def test_times_from_a_start_need_a_unit_however_a_trace_names_its_columns(read, header):
    with pytest.raises(Refusal, match=r"'timestamp' \('0', '701', '2500'\) have no unit.*--time-unit"):
        read(f"{header}\n0,1,1\n701,1,1\n2500,1,1\n")


@pytest.mark.parametrize(
    ("name", "values", "as_counter"),
    [
        ("requests", [5000, 5057, 5125, 5190], 190),
        ("requests", [5000, 5060, 5120], 120),
        ("requests", [5000] * 20 + [5010] * 20, 10),
        ("total_requests", [1000, 1200, 1500], 500),
        ("count", [50, 60, 70, 80, 3, 13, 23, 33], 63),
        ("requests_total", [50, 40, 60, 45, 70, 65], 195),
    ],
)
def test_values_that_contradict_their_name_may_be_totals_or_counts(read, name, values, as_counter):
    text = table(f"time,{name}", values)
    with pytest.raises(Refusal, match=r"running total.*--means counter.*--means count"):
        read(text)
    assert read(text, means=((None, TrafficKind.COUNT),)).total == sum(values)
    assert read(text, means=((None, TrafficKind.COUNTER),)).total == as_counter


def test_counts_that_mostly_rise_and_fall_a_little_are_counts(read):
    values = [100 + minute % 7 for minute in range(60)]
    assert read(table("time,requests", values)).total == sum(values)


@pytest.mark.parametrize(("totals", "means"), [(True, [100, 110, 90]), (False, [1000, 4400, 2700])])
def test_tokens_beside_a_count_may_be_totals_or_means(read, totals, means):
    text = table("time,requests,prompt_tokens", [10, 40, 30], [1000, 4400, 2700])
    with pytest.raises(Refusal, match="--tokens total or --tokens mean"):
        read(text)
    assert_array_equal(read(text, token_totals=totals).gauges[Gauge.PROMPT_TOKENS], means)
    named = text.replace("prompt", "total_prompt" if totals else "avg_prompt")
    assert_array_equal(read(named).gauges[Gauge.PROMPT_TOKENS], means)


def test_fewer_tokens_than_requests_are_means(read):
    trace = read(table("time,requests,output_tokens", [900, 800], [50, 60]))
    assert_array_equal(trace.gauges[Gauge.OUTPUT_TOKENS], [50, 60])


@pytest.mark.parametrize("names", ["t1,t2", "sent_at,received_at", "timestamp,time", "timestamp,started_at"])
def test_two_times_that_could_be_the_arrival_are_asked_about(read, names):
    text, (first, second) = log(names, lambda n, at: (at, at + 30)), names.split(",")
    with pytest.raises(Refusal, match=r"two times.*--time-column"):
        read(text)
    trace = read(text, time_column=first, means=((second, Moment.ENDED),))
    assert (trace.start, trace.requests.service_s[0]) == (AT, 30)


@pytest.mark.parametrize(
    ("names", "offsets"),
    [
        ("finish_time,launch_time", (30, 0)),
        ("t_start,t_end", (0, 30)),
        ("t_in,completed_at", (0, 30)),
        ("timestamp,finished_at", (0, 30)),
        ("timestamp,start_time,end_time", (30, 0, 30)),
        ("start_time,start_time_local,end_time", (0, 0, 30)),
    ],
)
def test_names_that_settle_the_arrival_need_no_flag(read, names, offsets):
    trace = read(log(names, lambda n, at: (at + each for each in offsets)))
    assert (trace.start, trace.requests.service_s[0]) == (AT, 30)


def test_a_logs_only_time_can_be_its_end(read):
    assert read(log("timestamp,latency_s", lambda n, at: (at + 30, 30)), time_ends=True).start == AT
    assert read(log("timestamp,end_time,latency_s", lambda n, at: (at + 30, at + 30, 30))).start == AT


def test_without_dates_a_first_token_may_be_a_moment_or_a_duration(read):
    text = "arrival_s,input_len,first_token_s\n0.5,9,0.9\n5,9,5.5\n9,9,9.1\n"
    with pytest.raises(Refusal, match="--means first_token_s=first-token-at or --means first_token_s=ttft"):
        read(text)
    assert_allclose(
        read(text, means=(("first_token_s", Moment.FIRST_TOKEN),)).requests.first_token_s, [0.4, 0.5, 0.1]
    )
    assert_allclose(
        read(text, means=(("first_token_s", Gauge.TTFT),)).requests.first_token_s, [0.9, 5.5, 9.1]
    )


@pytest.mark.parametrize(
    ("header", "wanted", "other"),
    [
        ("path", "/v1/chat/completions", "/health"),
        ("url", "/ask", "/status"),
        ("resource", "POST /v1/completions", "GET /health"),
        ("api", "chat", "health"),
        ("stage", "generate", "auth"),
        ("run_type", "llm", "retriever"),
        ("method", "POST", "GET"),
        ("span_name", "llm", "retrieval"),
        ("type", "generation", "tool"),
        ("msg", "request finished", "request started"),
        ("agent", "curl/8", "kube-probe/1.30"),
    ],
)
def test_rows_of_several_kinds_are_asked_about(read, header, wanted, other):
    text = log(f"timestamp,{header},latency_ms", lambda n, at: (at, other if n % 3 else wanted, 5))
    with pytest.raises(
        Refusal, match=rf"several kinds in '{header}'.*\(20\).*\(10\).*--series {header}=VALUE"
    ):
        read(text)
    trace = read(text, series=(f"{header}={wanted}",))
    assert trace.total == 10
    assert f"Rows left out: 20 with no match for --series ({other!r})." in trace.notes
    assert read(text, means=((None, TrafficKind.REQUESTS),)).total == 30


def test_a_kind_of_row_that_first_appears_late_is_asked_about(read, small_sample):
    with pytest.raises(Refusal, match="several kinds"):
        read(log("timestamp,path", lambda n, at: (at, "/health" if n == 29 else "/v1/completions")))


def test_several_paths_of_inference_and_each_users_own_message_are_one_kind(read):
    paths = ["/v1/completions?a=1", "/v1/embeddings"]
    assert read(log("timestamp,path,message", lambda n, at: (at, paths[n % 2], f"hello {n}"))).total == 30


def test_rows_that_share_a_requests_id_are_asked_about(read):
    with pytest.raises(Refusal, match="several rows for each 'trace_id'"):
        read(log("timestamp,trace_id,latency_ms", lambda n, at: (at, f"t{n // 3}", 5)))


def test_health_checks_among_series_are_asked_about(read):
    name = '"rate(http_requests_total{{handler=""{}""}}[1m])"'.format
    wide = table(f"time,{name('/health')},{name('/v1/completions')}", [1, 1], [2, 2])
    long = table("time,handler,rps", ["/health"] * 2, [1, 1]) + table("", ["/v1/completions"] * 2, [2, 2])
    for text in (wide, long):
        with pytest.raises(Refusal, match=r"/health.*--series"):
            read(text)
        assert read(text, series=("handler=/v1/*",)).total == 240


def test_a_number_can_be_said_to_be_a_label(read):
    text = table("time,zone,requests", [1, 1], [5, 4]) + table("", [2, 2], [7, 6])
    with pytest.raises(Refusal, match="COLUMN=label"):
        read(text)
    assert read(text, means=(("zone", Detail.LABEL),)).total == 22


def test_the_notes_begin_with_what_was_read(read):
    text = (
        log("timestamp,model,exec_time_s,gpu_ms", lambda n, at: (at, "m", 2 + n % 2, 7), 160)
        + "\nTotal,,400,\n"
    )
    assert read(text).notes == (
        "Read 1.csv as a table: 160 requests over 2 min, with a peak of 1.33 a second for 1 min, and a mean "
        "service time of 2.5 s.",
        "Used: 'timestamp' as the arrival; 'exec_time_s' as service time (s).",
        "Not used: 'model', 'gpu_ms'.",
        "Rows left out: 1 with no time ('Total').",
    )


@pytest.mark.parametrize(("name", "values"), [("rps", [2, 1]), ("rpm", [120, 60]), ("requests", [120, 60])])
def test_totals_of_tokens_are_divided_by_any_kind_of_traffic(read, name, values):
    text = table(f"time,{name},output_tokens", values, [24_000, 12_000])
    with pytest.raises(Refusal, match="--tokens"):
        read(text)
    assert_allclose(read(text, token_totals=True).gauges[Gauge.OUTPUT_TOKENS], 200)


def test_a_total_that_cannot_be_made_a_mean_is_not_used(read):
    trace = read(table("time,requests_total,total_output_tokens,total_duration_s", [5, 9], [7, 8], [8, 9]))
    assert "Not used: 'total_output_tokens', 'total_duration_s'." in trace.notes


@pytest.mark.parametrize("other", ["process.start", "key.created_at", "created_at"])
def test_a_time_that_never_changes_is_not_the_arrival(read, other):
    assert read(log(f"timestamp,{other}", lambda n, at: (at, AT - 5000))).start == AT


def test_a_time_days_before_the_logs_own_is_asked_about(read):
    with pytest.raises(Refusal, match="two times"):
        read(log("timestamp,created_at", lambda n, at: (at, AT - 1e6 - 7 * n)))


@pytest.mark.parametrize("label", ["metric", "statistic"])
def test_rows_of_different_measures_do_not_add_up(read, label):
    text = table(f"time,{label},count", ["avg"] * 2, [2, 1]) + table("", ["max"] * 2, [9, 8])
    with pytest.raises(Refusal, match=f"--series {label}=VALUE"):
        read(text)
