"""Known formats. nginx and Apache wrote their samples; the others are made up, in the maker's layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fleetops.errors import Refusal
from fleetops.sizing.importers import Hints, read_traffic
from fleetops.sizing.importers.hints import TrafficKind
from fleetops.sizing.traffic.trace import Gauge
from tests.support.traffic_files import assert_same

SAMPLES = Path(__file__).with_name("samples")
AT, NAN = 1772445600, np.nan
# Most logs have these rows: the arrival, latency, first token, prompt and output. The fifth failed.
ROWS = np.array(
    [
        (0.31, 4.2, 0.25, 812, 160),
        (1.5, 2.1, 0.18, 240, 75),
        (2.75, 0.05, 0.04, 96, 12),
        (4.125, 6.5, 0.42, 2048, 256),
        (5.6, NAN, NAN, NAN, NAN),
        (7.25, 1.8, 0.15, 128, 64),
    ]
)
TIMES, LATENCY, TOKENS, ALL = [0], [0, 1], [0, 1, 3, 4], [0, 1, 2, 3, 4]


def sample(name, **hints):
    return read_traffic([SAMPLES / name], Hints(**hints))


@pytest.mark.parametrize(
    ("name", "format", "not_requests", "known"),
    [
        ("alb.log", "Application Load Balancer", [2], LATENCY),
        ("classic-elb.log", "Classic Load Balancer", [2], TIMES),
        ("envoy-default.log", "Envoy access log", [2], LATENCY),
        ("istio-text.log", "Envoy access log", [2], LATENCY),
        ("istio.jsonl", "Envoy JSON", [2], LATENCY),
        ("envoy-gateway.jsonl", "Envoy JSON", [2], LATENCY),
        ("envoy-ai-gateway.jsonl", "Envoy JSON", [2], TOKENS),
        ("envoy-ai-gateway-older.jsonl", "Envoy JSON", [2], TOKENS),
        ("litellm-spendlogs.csv", "LiteLLM", [2, 5], ALL),
        ("litellm-spend-logs-v2.json", "LiteLLM", [2, 5], ALL),
        ("litellm-standard-logging.jsonl", "LiteLLM", [2, 5], ALL),
        ("langfuse-ui.csv", "Langfuse", [2], ALL),
        ("langfuse-ui-older-ms.jsonl", "Langfuse", [2], ALL),
        ("langfuse-api-v1.json", "Langfuse", [2], ALL),
        ("langfuse-blob-v2-ms.jsonl", "Langfuse", [2], ALL),
        ("guidellm-0.3.json", "guidellm", [], ALL),
        ("guidellm-0.5.json", "guidellm", [], ALL),
        ("aiperf-profile_export.jsonl", "aiperf", [0], ALL),
    ],
)
def test_a_known_log_gives_its_inference_requests_in_any_zone(name, format, not_requests, known):
    trace = sample(name, time_zone="Asia/Tokyo")
    requests, rows = trace.requests, np.delete(ROWS, not_requests, 0)
    if format == "LiteLLM":
        # It was not streamed, and has its end for its first token.
        rows[1, 2] = NAN
    arrived_s = trace.start - AT + requests.arrived_s
    found = [
        arrived_s,
        requests.service_s,
        requests.first_token_s,
        requests.prompt_tokens,
        requests.output_tokens,
    ]
    assert format in trace.notes[0]
    assert_allclose(np.transpose(found), np.where(np.isin(range(5), known), rows, NAN), atol=1e-5)


@pytest.mark.parametrize("name", ["nginx-timed.log", "nginx-rt.log", "nginx-ingress.log", "nginx-json.jsonl"])
def test_nginx_logs_a_request_at_its_end(name):
    trace = sample(name)
    assert_allclose(np.sort(trace.requests.service_s), [0.051, 0.401, 4.003, NAN])
    # The longest was sent first, and logged last.
    assert trace.requests.service_s[0] == 4.003
    assert np.isnan(trace.requests.prompt_tokens).all()


@pytest.mark.parametrize(
    "name", ["nginx-combined", "apache-common", "apache-vhost_combined", "apache-combined_D"]
)
def test_a_combined_log_gives_times_alone(name):
    trace = sample(f"{name}.log")
    assert (trace.total, trace.gauges) == (4, {})
    assert any("3 with no inference request" in note and "'GET /health'" in note for note in trace.notes)


def test_apaches_added_duration_can_be_named():
    hints = {"means": (("last_field", Gauge.LATENCY),), "duration_units": ((None, "us"),)}
    assert np.nanmax(sample("apache-combined_D.log", **hints).requests.service_s) == pytest.approx(
        4, abs=0.01
    )


def access_log(*requests):
    line = '192.0.2.1 - - [02/Mar/2026:09:00:{:02} +0000] "{} HTTP/1.1" {} 9 "-" "client"\n'.format
    return "".join(line(second, *request) for second, request in enumerate(requests))


def test_refused_access_is_left_out_and_overload_is_not(read):
    trace = read(
        "nginx starts\n" + access_log(*(("POST /v1/completions", each) for each in (200, 401, 429, 503)))
    )
    assert trace.total == 3
    assert any(
        "1 with a redirect or a refusal of access ('401'); 1 with another format" in n for n in trace.notes
    )


def test_posts_to_a_path_of_ones_own_are_asked_about(read):
    text = access_log(*[("POST /ask?q=1", 200)] * 3, ("POST /v1/completions", 200), ("GET /", 200))
    with pytest.raises(
        Refusal, match=r"3 with a POST to an unknown path \('POST /ask'\).*--series path=PATH"
    ):
        read(text)
    assert read(text, series=("path=/ask",)).total == 3
    assert read(text, series=("path=/ask", "path=/v1/*")).total == 4
    assert read(text + access_log(("OPTIONS /ask", 204)), series=("path=*",)).total == 5


@pytest.mark.parametrize(
    "name",
    ["cloudwatch-console.csv", "cloudwatch-get-metric-data.json", "cloudwatch-get-metric-statistics.json"],
)
def test_a_period_that_cloudwatch_omits_had_no_requests(name):
    trace = sample(name)
    assert (trace.start, trace.step_s, list(trace.counts)) == (AT, 60, [120, 180, 1500, 0, 240, 90])


def test_cloudwatchs_metrics_have_their_own_units_and_statistics(read):
    bedrock = sample("cloudwatch-console.csv")
    assert_allclose([bedrock.gauges[Gauge.LATENCY][0], bedrock.gauges[Gauge.PROMPT_TOKENS][0]], [2.1205, 500])
    assert not sample("cloudwatch-get-metric-data.json").gauges
    named = sample("cloudwatch-get-metric-data.json", means=(("TargetResponseTime", Gauge.LATENCY),))
    assert named.gauges[Gauge.LATENCY][0] == 2.12
    with pytest.raises(Refusal, match="RequestCount Average"):
        read((SAMPLES / "cloudwatch-get-metric-statistics.json").read_text().replace('"Sum"', '"Average"'))


@pytest.mark.parametrize("name", ["openai-completions.csv", "openai-completions.json"])
def test_openais_buckets_add_up_and_a_blank_one_is_no_traffic(name):
    trace = sample(name)
    assert (trace.start, trace.step_s, trace.total, trace.counts[3]) == (AT, 60, 2160, 0)
    assert trace.mean(Gauge.PROMPT_TOKENS) == pytest.approx(500)


def test_pages_of_an_api_may_follow_each_other(read):
    page = json.loads((SAMPLES / "openai-completions.json").read_text())
    assert read("\n".join(json.dumps(page | {"data": [each]}) for each in page["data"])).total == 2160


@pytest.mark.parametrize("name", ["grafana-formatted.csv", "grafana-excel-utf16.csv"])
def test_grafanas_formatted_values_are_numbers(name):
    assert_array_equal(sample(name).counts / 60, [12, 15.5, 1200, NAN, 0, 9.25])


@pytest.mark.parametrize(
    ("name", "total", "span_s"),
    [
        ("azure-2024.csv", 6, 8),
        ("burstgpt-3.csv", 6, 16),
        ("mooncake.jsonl", 5, 16),
        ("qwen-bailian.jsonl", 5, 7),
        ("gentd26-lora_request_trace.csv", 6, 236),
        ("servegen-chunk-0-trace.csv", 4500, 3000),
    ],
)
def test_a_public_trace_has_its_own_unit_of_time(name, total, span_s):
    trace = sample(name)
    assert (trace.total, trace.span_s) == (total, span_s)


@pytest.mark.parametrize(
    ("name", "said"),
    [("guidellm-0.5-sampled.json", "only a sample"), ("langfuse-traces.csv", "the observations")],
)
def test_an_export_that_lacks_requests_is_refused(name, said):
    with pytest.raises(Refusal, match=said):
        sample(name)


def test_a_format_is_known_with_words_for_names_and_spaces_around_cells(read):
    text = (SAMPLES / "litellm-spendlogs.csv").read_text()
    worded = text.replace("call_type", "Call Type").replace("startTime", "Start Time")
    assert_same(read(worded.replace(",acompletion,", ", acompletion ,")), read(text))


def test_a_flag_that_another_file_needs_leaves_a_formats_rules(read):
    other = "timestamp,cost\n1772442000.5,3\n1772442007.1,2\n"
    log = access_log(("POST /v1/completions", 200), ("GET /health", 200))
    assert read(other, log, means=((None, TrafficKind.REQUESTS),)).total == 3


def test_the_longest_of_nginxs_times_is_the_requests(read):
    text = "entrypoint: starting\n" * 80 + access_log(("POST /generate", 200)).replace(
        "\n", " 0.001 0.400 8.000\n"
    )
    assert read(text).requests.service_s[0] == 8


@pytest.mark.parametrize("key", ["uri", "request_path", "something_else"])
def test_envoys_health_checks_are_left_out_whatever_the_paths_key(read, key):
    text = (SAMPLES / "envoy-gateway.jsonl").read_text()
    assert read(text.replace("x-envoy-origin-path", key)).total == 5


def test_a_request_that_two_sidecars_logged_is_asked_about(read):
    text = (SAMPLES / "istio.jsonl").read_text()
    with pytest.raises(Refusal, match="several rows for each 'request_id'"):
        read(text + text.replace("outbound", "inbound"))
    assert read(text + text.replace("outbound", "inbound"), series=("upstream_cluster=inbound*",)).total == 5


def test_cloudwatchs_label_gives_the_period_of_sparse_sums(read):
    rows = "".join(f"2026/03/02 10:{minute}0:00,600\n" for minute in range(3))
    trace = read(f"Id,m1\nFull label,AWS/ApplicationELB RequestCount Sum 60\nLabel,a\n{rows}")
    assert (trace.step_s, trace.counts.max(), trace.total) == (60, 600, 1800)
