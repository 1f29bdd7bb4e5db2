"""Open-loop load: sends each request on schedule, whether or not earlier ones have finished."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from fleetops.sizing.loadgen.client import Client, RequestOutcome, Result, TargetServer
from fleetops.sizing.loadgen.preflight import connect, raise_file_limit

# (Seconds from the start, prompt tokens, output tokens)
Arrival = tuple[float, float, float]

# Above a fleet's default queue limit, so that the fleet refuses requests before this client does.
MAX_OPEN = 2000
TICK_S = 0.1
MAX_SHORTENINGS = 12
REASONS_SHOWN = 5


@dataclass
class Replay:
    results: list[Result] = field(default_factory=list)  # In schedule order.
    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)  # Of those that have ended.
    # Unix time at which `due_s` is 0.
    began_at: float = 0
    elapsed_s: float = 0
    stopped: bool = False


def replay(
    server: TargetServer,
    arrivals: Iterable[Arrival],
    *,
    max_open: int = MAX_OPEN,
    stop: Callable[[], object] = lambda: False,
    on_tick: Callable[[Replay], None] = lambda _: None,
) -> Replay:
    """Sends the arrivals, which must be in time order. It calls `stop` and `on_tick` ten times a second."""
    raise_file_limit(max_open)
    # Generating a schedule is slow, so do it before the clock starts.
    run, arrivals = Replay(), iter(arrivals)

    async def supervise() -> None:
        sending = asyncio.create_task(_send_all(server, arrivals, max_open, run))
        while not sending.done():
            if not run.stopped and stop():
                run.stopped = sending.cancel()
            await asyncio.wait([sending], timeout=TICK_S)
            if run.began_at:
                run.elapsed_s = time.time() - run.began_at
                on_tick(run)
        if not sending.cancelled():
            sending.result()

    asyncio.run(supervise())
    return run


async def _send_all(server: TargetServer, arrivals: Iterable[Arrival], max_open: int, run: Replay) -> None:
    async with connect(server) as client, asyncio.TaskGroup() as group:
        run.began_at, began = time.time(), time.monotonic()
        for due_s, prompt_tokens, output_tokens in arrivals:
            # Yield even when late, so that earlier requests get to run.
            await asyncio.sleep(max(0, began + due_s - time.monotonic()))
            output_tokens = max(1, round(output_tokens)) if client.generates else 0
            result = Result(max(1, round(prompt_tokens)), output_tokens, float(due_s))
            if len(run.results) - run.outcomes.total() < max_open:
                group.create_task(_send(client, result, began, run))
            else:
                result.outcome = RequestOutcome.UNSENT
                run.outcomes[result.outcome] += 1
            run.results.append(result)


async def _send(client: Client, result: Result, began: float, run: Replay) -> None:
    result.lateness_s = max(0, time.monotonic() - began - result.due_s)
    wanted = result.prompt_tokens, result.output_tokens
    for _ in range(MAX_SHORTENINGS):
        result.prompt_tokens, result.output_tokens = size = client.prompts.fit_to_context(*wanted)
        result.outcome, result.shortened = RequestOutcome.UNFINISHED, size != wanted
        await client.send(result)
        if result.status not in (400, 413, 422) or not client.prompts.learn_limit(result.reason, sum(size)):
            break
    run.outcomes[result.outcome] += 1


@dataclass(frozen=True)
class Distribution:
    mean: float
    median: float
    p99: float
    most: float


@dataclass(frozen=True)
class ReplaySummary:
    """What `replay --json` prints."""

    sent: int
    answered: int
    refused: int
    failed: int
    unfinished: int
    unsent: int
    shortened: int
    stopped: bool
    elapsed_s: float
    queue_target_s: float
    # The share of finished requests that were answered after a queue time within the target.
    within_target: float | None
    # These three cover only the answered requests.
    queue_s: Distribution | None
    first_token_s: Distribution | None
    latency_s: Distribution | None
    lateness_s: Distribution | None
    # The most common errors, with their counts.
    reasons: dict[str, int]


def summarize(run: Replay, queue_target_s: float) -> ReplaySummary:
    outcomes = Counter(each.outcome for each in run.results)
    sent = [each for each in run.results if each.outcome != RequestOutcome.UNSENT]
    answered = [each for each in sent if each.outcome == RequestOutcome.ANSWERED]
    unanswered = [each for each in sent if each.outcome in (RequestOutcome.REFUSED, RequestOutcome.FAILED)]
    queue_s, ended = _distribution(each.queue_s for each in answered), len(answered) + len(unanswered)
    within = sum(each.queue_s <= queue_target_s for each in answered)
    return ReplaySummary(
        sent=len(sent),
        answered=len(answered),
        refused=outcomes[RequestOutcome.REFUSED],
        failed=outcomes[RequestOutcome.FAILED],
        unfinished=outcomes[RequestOutcome.UNFINISHED],
        unsent=outcomes[RequestOutcome.UNSENT],
        shortened=sum(each.shortened for each in sent),
        stopped=run.stopped,
        elapsed_s=run.elapsed_s,
        queue_target_s=queue_target_s,
        # Only a router reports queue times.
        within_target=within / ended if ended and (queue_s or not answered) else None,
        queue_s=queue_s,
        first_token_s=_distribution(each.first_token_s for each in answered),
        latency_s=_distribution(each.latency_s for each in answered),
        lateness_s=_distribution(each.lateness_s for each in sent),
        reasons=dict(Counter(each.reason for each in unanswered).most_common(REASONS_SHOWN)),
    )


def _distribution(times_s: Iterable[float]) -> Distribution | None:
    known = np.fromiter(times_s, float)
    known = known[~np.isnan(known)]
    return (
        Distribution(float(known.mean()), *np.quantile(known, [0.5, 0.99, 1]).tolist())
        if len(known)
        else None
    )
