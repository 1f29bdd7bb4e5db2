import numpy as np
import pytest

from fleetops.errors import Refusal
from fleetops.sizing.loadgen.schedule import Length, Schedule
from fleetops.sizing.traffic.trace import Gauge, Requests, Trace

UNKNOWN = np.full(3, np.nan)
REQUESTS = Requests(
    np.array([1.0, 4, 8]), np.array([10, np.nan, 30]), np.array([5.0, 6, 700]), UNKNOWN, UNKNOWN
)
LOG = Trace(0, 10, np.array([3.0]), requests=REQUESTS, complete=True)
COUNTS = Trace(0, 60, np.array([100, np.nan, 100]), gauges={Gauge.OUTPUT_TOKENS: np.array([7, np.nan, 9])})


def test_a_log_keeps_its_times_and_sizes_and_an_unknown_size_is_the_mean():
    assert list(Schedule(LOG)) == [(1, 10, 5), (4, 20, 6), (8, 30, 700)]


def test_skip_is_in_the_traces_time_and_the_limit_in_the_replays():
    assert list(Schedule(LOG, speed=2, skip_s=2, limit_s=2)) == [(1, 20, 6)]


def test_sizes_can_be_set_or_capped():
    schedule = Schedule(LOG, prompt=Length(exactly=50), output=Length(cap=100))
    assert [each[1:] for each in schedule] == [(50, 5), (50, 6), (50, 100)]


def test_counts_become_seeded_arrivals_with_their_steps_sizes_and_none_in_a_gap():
    arrivals = list(Schedule(COUNTS, seed=1))
    assert len(arrivals) == 200
    assert {(due_s // 60, output) for due_s, _, output in arrivals} == {(0, 7), (2, 9)}
    assert arrivals == list(Schedule(COUNTS, seed=1)) != list(Schedule(COUNTS, seed=2))


@pytest.mark.parametrize(
    ("trace", "options", "cause"),
    [
        (COUNTS, {"skip_s": 180}, "passes the end"),
        (COUNTS, {"skip_s": 60, "limit_s": 60}, "no request in that time"),
        (COUNTS, {"speed": 100, "scale": 100}, "a second at the peak"),
        (Trace(0, 86400, np.array([1e7])), {}, "10,000,000 requests"),
    ],
)
def test_a_load_that_is_empty_or_too_large_is_refused(trace, options, cause):
    with pytest.raises(Refusal, match=cause):
        Schedule(trace, **options)
