"""Profiles the stand-in replica's batch, whose speed is known, on a simulated clock."""

import selectors
import time
from contextlib import nullcontext

import pytest

from fleetops.sizing.loadgen import profiling
from fleetops.sizing.loadgen.client import RequestOutcome, RequestStyle, TargetServer
from fleetops.sizing.loadgen.profiling import ProfilePlan, profile
from serving.paced import SharedBatch
from serving.protocol.messages import Task

FIXED_S, PROMPT_TOKEN_S, OUTPUT_TOKEN_S = 0.02, 0.0005, 0.01


class Replica:
    """Replaces the HTTP client."""

    server, style, generates = TargetServer("", model="paced"), RequestStyle(Task.GENERATE, ""), True

    def __init__(self, slowdown, batch_limit):
        self.batch, self.time_factor = SharedBatch(slowdown, batch_limit), 1

    async def send(self, result):
        sent_at = time.monotonic()
        prefill_s = FIXED_S + PROMPT_TOKEN_S * result.prompt_tokens
        async with self.batch.joined() as began:
            await self.batch.until(began + self.time_factor * (prefill_s + OUTPUT_TOKEN_S))
            result.first_token_s = time.monotonic() - sent_at
            await self.batch.until(
                began + self.time_factor * (prefill_s + OUTPUT_TOKEN_S * result.output_tokens)
            )
        result.outcome, result.counted = RequestOutcome.ANSWERED, True
        result.latency_s = time.monotonic() - sent_at
        return result


@pytest.fixture
def make_replica(monkeypatch):
    clock = [0.0]

    def skip_waiting(_, timeout):
        clock[0] += max(timeout or 0, 1e-9)
        return []

    def make(slowdown, batch_limit=4096):
        replica = Replica(slowdown, batch_limit)
        monkeypatch.setattr(profiling, "connect", lambda _: nullcontext(replica))
        return replica

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: clock[0])
        patch.setattr(selectors.DefaultSelector, "select", skip_waiting)
        yield make


def test_it_recovers_the_model_and_stops_on_the_plateau(make_replica):
    replica_model = profile(make_replica(0.1).server, ProfilePlan()).replica_model
    times_s = (replica_model.fixed_s, replica_model.prompt_token_s, replica_model.output_token_s)
    assert times_s == pytest.approx((FIXED_S, PROMPT_TOKEN_S, OUTPUT_TOKEN_S), rel=0.01)
    assert dict(replica_model.slowdown) == pytest.approx(
        {2**n: 1 + 0.1 * (2**n - 1) for n in range(7)}, rel=0.01
    )
    assert (replica_model.slots, replica_model.assumptions) == (16, ())


def test_it_finds_how_many_a_server_runs_at_once(make_replica):
    measurement = profile(make_replica(0.02, batch_limit=6).server, ProfilePlan())
    assert (measurement.slots, measurement.why_slots) == (
        6,
        "The server runs 6 requests at once, and queues any more.",
    )


def test_it_says_when_time_ran_out_before_the_plateau(make_replica):
    measurement = profile(make_replica(0).server, ProfilePlan(limit_s=10))
    assert time.monotonic() <= 10.01
    assert "more may be better. There was no time" in measurement.why_slots


def test_a_slow_start_is_reported_and_does_not_set_the_baseline(make_replica):
    replica = make_replica(0.1)
    replica.time_factor = 3
    replica_model = profile(
        replica.server, ProfilePlan(), lambda _: setattr(replica, "time_factor", 1)
    ).replica_model
    assert replica_model.output_token_s == pytest.approx(OUTPUT_TOKEN_S, rel=0.01)
    assert "varied by a factor of 3.0" in replica_model.assumptions[0]
