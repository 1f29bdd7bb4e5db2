import pytest

from fleetops.errors import Refusal
from fleetops.sizing.loadgen import profiling
from fleetops.sizing.loadgen.client import TargetServer
from fleetops.sizing.loadgen.profiling import ProfilePlan, profile
from serving.protocol.messages import Task
from tests.support.paced import running_paced

SMALL = ProfilePlan(prompt_tokens=20, output_tokens=4, max_concurrency=2)


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """A short time limit would do the same, but a slow host could reach it."""
    monkeypatch.setattr(profiling, "WINDOW_SHARE", 0)


@pytest.mark.slow
def test_a_real_servers_tokens_are_counted_and_timed():
    with running_paced("--prompt-token-s 0.0001 --output-token-s 0.01") as url:
        measurement = profile(TargetServer(url), SMALL)
    alone = measurement.levels[0]
    assert (measurement.replica_model.prompt_tokens, measurement.replica_model.output_tokens) == (20, 4)
    assert alone.latency_s >= alone.first_token_s >= 0.012


def test_it_never_exceeds_max_concurrency_and_begins_each_prompt_differently(stand_in):
    server, prompts = stand_in(token_s=0.005), []
    measurement = profile(
        TargetServer(server.url), SMALL, lambda _: prompts.append(server.seen["body"]["messages"])
    )
    assert [each.concurrency for each in measurement.levels] == [1, 2]
    assert server.seen["peak"] <= 2
    assert prompts[0] != prompts[1]


@pytest.mark.parametrize(
    ("behaviour", "task"),
    [
        ({"usage": "refused"}, Task.GENERATE),
        ({"paths": ["/v1/completions"]}, Task.GENERATE),
        ({"paths": ["/v1/embeddings"]}, Task.EMBED),
        ({"paths": ["/classify"]}, Task.CLASSIFY),
    ],
)
def test_it_finds_the_endpoint_and_options_that_a_server_accepts(stand_in, behaviour, task):
    measurement = profile(TargetServer(stand_in(**behaviour).url), SMALL)
    assert (measurement.model, measurement.task) == ("paced", task)


def test_a_server_that_fails_under_load_keeps_what_was_measured(stand_in):
    server = stand_in()
    measurement = profile(
        TargetServer(server.url), SMALL, lambda _: server.tell(status=503, error="Too busy.")
    )
    assert measurement.slots == 1
    assert "A request failed at concurrency 2. 503" in measurement.why_slots
    assert any("only requests alone" in each for each in measurement.replica_model.assumptions)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ({"models": ["a", "b"]}, "serves 2 models.*--upstream-model"),
        ({"key": "secret"}, "needs a valid API key"),
        (
            {"status": 500, "error": '{"error": "Out of memory."}'},
            "failed a small test request.*Out of memory",
        ),
        ({"raw": ["HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>"]}, "not in OpenAI's format"),
    ],
)
def test_a_server_that_cannot_be_measured_is_refused_with_the_cause(stand_in, behaviour, cause):
    with pytest.raises(Refusal, match=cause):
        profile(TargetServer(stand_in(**behaviour).url), SMALL)


def test_a_server_that_hangs_is_given_up_at_the_limit(stand_in):
    with pytest.raises(Refusal, match="too few requests"):
        profile(TargetServer(stand_in(hang_at=0).url), ProfilePlan(limit_s=0.2))
