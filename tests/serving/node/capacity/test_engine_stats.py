"""The readers, on pages made up in each engine's format. test_real_engines.py has the engines themselves."""

import pytest

from serving.node.capacity.engine_stats import MAX_PAUSE_S, EngineStats
from serving.node.capacity.readers.base import FACTS_S
from serving.node.capacity.readers.metrics_page import MAX_LINES
from serving.node.health.probes import MAX_PAGE_BYTES, ProbeFailed
from tests.support.engine_stats import Reader, serving_pages


@pytest.fixture
def server():
    with serving_pages() as server:
        yield server


@pytest.fixture
def reader(server):
    with Reader(server.url) as reader:
        yield reader


def series(prefix, labels, **values):
    text = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return "".join(
        f"# HELP {prefix}{name} Text.\n{prefix}{name}{{{text}}} {values[name]}\n" for name in values
    )


def vllm(engine=0, model="m", **changes):
    values = {
        "num_requests_running": 8,
        "num_requests_waiting": 21,
        "num_requests_waiting_by_reason": 21,
        "kv_cache_usage_perc": 0.25,
        "num_preemptions_total": 3,
        "prefix_cache_queries_total": "1.5e+06",
        "prefix_cache_hits_total": 640,
        "external_prefix_cache_hits_total": 7,
    }
    return series("vllm:", {"engine": engine, "model_name": model}, **values | changes)


def vllm_cache(engine=0, **config):
    return series("vllm:", {"engine": engine, "block_size": 16} | config, cache_config_info=1)


def sglang_load(rank=0, **changes):
    load = {"dp_rank": rank, "num_running_reqs": 5, "num_waiting_reqs": 2, "num_unreceived_reqs": 0}
    return load | {"max_total_num_tokens": 9000, "max_running_requests": 16, "token_usage": 0.5} | changes


def llama_props(slots=4, context=1000, metrics=False):
    return {
        "total_slots": slots,
        "default_generation_settings": {"n_ctx": context},
        "endpoint_metrics": metrics,
    }


def test_vllm_is_read_with_one_request(server, reader):
    server.pages["/metrics"] = vllm() + vllm_cache(kv_cache_size_tokens=1600, num_gpu_blocks=400)
    assert reader.read() == EngineStats("vLLM", 8, 21, None, 1600 - 16, 0.25, 3, 1_500_000, 640)
    server.asked.clear()
    reader.read(after_s=1000)
    assert server.asked == ["/metrics"]


@pytest.mark.parametrize("size", [{"kv_cache_size_tokens": 1600}, {"kv_cache_size_tokens": None}, {}])
def test_vllms_data_parallel_engines_are_added_up(server, size):
    caches = "".join(vllm_cache(engine, num_gpu_blocks=200, **size) for engine in (0, 1))
    server.pages["/metrics"] = vllm(0) + vllm(1, num_requests_running=2, kv_cache_usage_perc=0.75) + caches
    with Reader(server.url, command=["vllm", "serve", "--max-num-seqs", "8"]) as reader:
        assert reader.read() == EngineStats("vLLM", 10, 42, 16, 3200 - 32, 0.5, 6, 3_000_000, 1280)


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        (["vllm", "serve"], None),
        (["vllm", "--max_num_seqs=12"], 12),
        (["sh", "-c", "exec vllm serve --max-num-seqs 4 --max-num-seqs 6"], 6),
        (["vllm", "--max-num-active-seqs", "3", "--max-num-seqs", "8"], 3),
        (["sh", "-c", "vllm serve --max-num-seqs $SEQS"], None),
        (["vllm", "--max-num-seqs"], None),
    ],
)
def test_vllms_limit_is_taken_from_its_command(server, command, limit):
    server.pages["/metrics"] = vllm()
    with Reader(server.url, command=command) as reader:
        assert reader.read().max_running == limit


def test_a_vllm_with_its_statistics_off_still_has_its_limit(server):
    with Reader(server.url, command=["vllm", "--max-num-seqs", "8", "-dp", "2"]) as reader:
        assert reader.read() == EngineStats("vLLM", max_running=16)


def test_older_names_and_underscores_are_read(server, reader):
    values = {
        "gpu_cache_usage_perc": 0.5,
        "gpu_prefix_cache_queries_total": 9,
        "gpu_prefix_cache_hits_total": 4,
    }
    server.pages["/metrics"] = series("vllm_", {"model_name": "base"}, num_requests_running=1, **values)
    assert reader.read() == EngineStats("vLLM", 1, kv_usage=0.5, cache_queried_tokens=9, cached_tokens=4)


def test_of_several_models_only_the_fleets_is_read(server, reader):
    others = vllm(model="other") + vllm_cache(kv_cache_size_tokens=1600)
    server.pages["/metrics"] = others + vllm(num_requests_running=1)
    stats = reader.read()
    # The cache's line names no model, so it could be the other's.
    assert (stats.running, stats.waiting, stats.kv_tokens) == (1, 21, None)
    server.pages["/metrics"] = others + vllm(model="third")
    assert reader.read() is None


@pytest.mark.parametrize("bad", ["NaN", "+Inf", "-1", "1e300"])
def test_an_impossible_value_makes_only_its_figure_unknown(server, reader, bad):
    server.pages["/metrics"] = vllm(0) + vllm(1, num_requests_waiting=bad, kv_cache_usage_perc=bad)
    stats = reader.read()
    assert (stats.running, stats.waiting, stats.kv_usage) == (16, None, None)


GARBAGE = {
    "html": "<html>Hello</html>",
    "bytes": b'\xff\xfe\x00\nvllm:num_requests_running{a="\xff"} 1\n',
    "broken": 'vllm:num_requests_running{a="b 1\nvllm:num_requests_running{} \nvllm:num_requests_running x',
    "huge timestamp": "vllm:num_requests_running 1 " + "9" * 400,
    "nested": '{"a":' + "[" * 100_000,
    "wrong types": {"loads": [{"num_running_reqs": -1}], "total_slots": "4", "max_total_num_tokens": 1.5},
    "too many series": "".join(f'vllm:num_requests_running{{a="{n}"}} 1\n' for n in range(MAX_LINES + 1)),
    "too large": vllm() + "#" * MAX_PAGE_BYTES,
    "redirect": 302,
    "refused": 401,
    "missing": 404,
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_a_server_that_reports_nothing_is_asked_rarely(server, reader, kind):
    server.pages = dict.fromkeys(["/metrics", "/props", "/v1/loads", "/get_server_info"], GARBAGE[kind])
    assert reader.read() is None
    assert len(server.asked) <= 6
    assert "/elsewhere" not in server.asked
    server.pages = {"/metrics": vllm()}
    server.asked.clear()
    assert (reader.read(after_s=MAX_PAUSE_S - 1), server.asked) == (None, [])
    assert reader.read(after_s=1).engine == "vLLM"


def test_a_server_that_fails_at_first_is_asked_again_ever_more_rarely(server, reader):
    server.pages = {"/props": 500, "/metrics": 503}
    assert not any(reader.read(after_s=1) for _ in range(60))
    assert server.asked.count("/props") == 6
    server.pages["/metrics"] = vllm()
    assert reader.read(after_s=5).engine == "vLLM"


def test_a_server_is_followed_through_restarts(server, reader):
    server.pages = {"/metrics": vllm()}
    assert reader.read().engine == "vLLM"
    server.pages = {"/props": llama_props(slots=2), "/slots": []}
    assert reader.read() == EngineStats("llama.cpp", max_running=2)
    server.pages["/props"] = llama_props(slots=3)
    assert [reader.read(after_s).max_running for after_s in (1, FACTS_S)] == [2, 3]
    server.pages["/slots"] = 502
    with pytest.raises(ProbeFailed, match="/slots with status 502"):
        reader.read()
    server.pages = {"/props": llama_props(slots=5), "/slots": []}
    assert reader.read().max_running == 5
    server.pages = {}
    reader.read()
    assert reader.read(after_s=1) is None
    server.pages = {"/v1/loads": {"loads": [sglang_load()]}}
    assert reader.read(after_s=1).engine == "SGLang"


def test_sglang_is_read_without_its_metrics(server, reader):
    server.pages["/v1/loads"] = {"loads": [sglang_load(0), sglang_load(1, token_usage=1)]}
    assert reader.read() == EngineStats("SGLang", 10, 4, 32, 18000, 0.75)
    server.asked.clear()
    reader.read(after_s=FACTS_S)
    assert server.asked == ["/v1/loads"]


@pytest.mark.parametrize(
    ("running", "queued", "expected"), [(5, 0, (8, 0)), (15, 0, (16, 2)), (5, 2, (5, 5))]
)
def test_sglangs_arrivals_wait_only_if_it_is_full(server, reader, running, queued, expected):
    load = sglang_load(num_running_reqs=running, num_waiting_reqs=queued, num_unreceived_reqs=3)
    server.pages["/v1/loads"] = {"loads": [load]}
    stats = reader.read()
    assert (stats.running, stats.waiting) == expected


def sglang_metrics():
    page = ""
    for dp_rank in (0, 1):
        for tp_rank in (0, 1):
            labels = {"model_name": "m", "dp_rank": dp_rank, "tp_rank": tp_rank, "pp_rank": 0, "priority": ""}
            page += series("sglang:", labels, num_running_reqs=3, num_queue_reqs=1, token_usage=0.5)
            page += series("sglang:", labels, num_retracted_requests_total=2, max_total_num_tokens=9000)
            page += series("sglang:", labels | {"priority": 5}, num_running_reqs=3)
    for streaming in ("true", "false"):
        page += series("sglang:", {"model_name": "m", "is_streaming": streaming}, prompt_tokens_total=500)
    return page


def test_sglangs_counters_are_added_to_its_loads(server, reader):
    server.pages = {"/v1/loads": {"loads": [sglang_load()]}, "/metrics": sglang_metrics()}
    assert reader.read() == EngineStats("SGLang", 5, 2, 16, 9000, 0.5, 4, 1000, 0)
    for source in ("device", "host"):
        labels = {"model_name": "m", "cache_source": source}
        server.pages["/metrics"] += series("sglang:", labels, cached_tokens_total=100)
    assert [reader.read(after_s).cached_tokens for after_s in (0.25, 2)] == [0, 200]


def test_an_older_sglang_is_read_from_its_metrics_and_its_settings(server, reader):
    ranks = [{"effective_max_running_requests_per_dp": 24}] * 2
    info = {
        "max_total_num_tokens": 9000,
        "dp_size": 2,
        "max_running_requests": None,
        "internal_states": ranks,
    }
    server.pages = {"/get_server_info": info, "/metrics": sglang_metrics()}
    assert reader.read() == EngineStats("SGLang", 6, 2, 48, 18000, 0.5, 4, 1000, 0)
    reader.read(after_s=0.25)
    server.asked.clear()
    reader.read(after_s=0.25)
    assert server.asked == ["/metrics"]
    del server.pages["/metrics"]
    assert reader.read() == EngineStats("SGLang", max_running=48, kv_tokens=18000)


def test_a_newer_llama_server_gives_its_kv_use_and_cache_hits(server, reader):
    slots = [{"is_processing": busy, "n_prompt_tokens": 200} for busy in (True, True, False, False)]
    metrics = "llamacpp:requests_processing 2\nllamacpp:requests_deferred 0\n"
    metrics += "llamacpp:prompt_tokens_total 70\nllamacpp:prompt_tokens_cached_total 30"
    server.pages = {"/props": llama_props(metrics=True), "/slots": slots, "/metrics": metrics}
    in_doubt = {"fails_when_full": True, "kv_may_be_split": True}
    assert reader.read() == EngineStats("llama.cpp", 2, 0, 4, 1000, 0.4, None, 100, 30, **in_doubt)
    assert reader.read(idle=True).kv_usage is None
    with Reader(server.url, command=["llama-server"]) as launched:
        assert [launched.read(idle=idle).kv_usage for idle in (False, True)] == [0.4, 0]
    slots[3]["n_prompt_tokens"] = 900
    # More than one cache of 1,000 tokens could hold, so each slot has its own.
    assert reader.read().kv_tokens is None
    slots[3]["n_prompt_tokens"] = 0
    assert reader.read(after_s=FACTS_S).kv_tokens is None


@pytest.mark.parametrize(
    ("flags", "slots", "tokens"),
    [
        ("", 4, 1000),
        ("", 2, None),
        ("-np 4", 4, None),
        ("-np -1 -c 4000", 4, 4000),
        ("--parallel 8 -kvu", 8, 1000),
        ("--parallel 8 -kvu --no-kv-unified", 8, None),
    ],
)
def test_llama_servers_cache_counts_only_if_its_slots_share_it(server, flags, slots, tokens):
    server.pages["/props"] = llama_props(slots)
    with Reader(server.url, command=["llama-server", *flags.split()] if flags else []) as reader:
        stats = reader.read(idle=True)
    assert (stats.kv_tokens, stats.fails_when_full, server.asked) == (tokens, bool(tokens), ["/props"])
