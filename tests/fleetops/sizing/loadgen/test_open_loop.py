from fleetops.sizing.loadgen.client import TargetServer
from fleetops.sizing.loadgen.open_loop import replay, summarize
from tests.support.paced import running_paced


def test_requests_go_on_time_though_none_is_answered_up_to_max_open(stand_in):
    # Preflight asks for one token, and so is answered.
    server, seen = stand_in(hang_at=1), []
    arrivals = [(index / 100, 10, 5) for index in range(8)]
    run = replay(
        TargetServer(server.url),
        arrivals,
        max_open=6,
        on_tick=lambda run: seen.append(len(run.results)),
        stop=lambda: 8 in seen and server.seen["running"] == 6,
    )
    summary = summarize(run, 1)
    assert (summary.sent, summary.unfinished, summary.unsent, summary.stopped) == (6, 6, 2, True)


def test_no_request_goes_early_and_a_server_without_a_router_has_no_queue_time(stand_in):
    run = replay(TargetServer(stand_in().url), [(0, 10, 2), (0.3, 10, 2)])
    summary = summarize(run, 1)
    assert run.elapsed_s >= 0.29
    assert (summary.answered, summary.queue_s, summary.within_target) == (2, None, None)


def test_refusals_are_counted_apart_from_failures_and_both_miss_the_target(stand_in):
    server = stand_in(error="No.", spares_bytes=1000)
    for status, expected in ((429, (2, 0)), (500, (0, 2))):
        server.tell(status=status)
        summary = summarize(replay(TargetServer(server.url), [(0, 1000, 1)] * 2), 1)
        assert (summary.refused, summary.failed, summary.within_target) == (*expected, 0)
        assert [(reason[:3], count) for reason, count in summary.reasons.items()] == [(str(status), 2)]


def test_a_stream_that_ends_early_has_failed(stand_in):
    assert summarize(replay(TargetServer(stand_in(end_early_at=2).url), [(0, 10, 5)]), 1).failed == 1


def test_a_request_beyond_the_context_is_shortened():
    with running_paced("--context-tokens 100 --output-token-s 0") as url:
        summary = summarize(replay(TargetServer(url), [(0, 5000, 10), (0, 20, 10)]), 1)
    assert (summary.answered, summary.shortened) == (2, 1)
