"""A load that steps up, stays high and falls, on a fleet that autoscales."""

import asyncio
import time
from itertools import groupby

from benchmarks.fleet import paced
from benchmarks.fleet.site import Site, empty_site, traffic
from benchmarks.report import Row, Table, at_most
from benchmarks.router.clients.calls import Call
from benchmarks.router.clients.replay import replay
from benchmarks.router.upstreams.wire import MODEL

STEP_AT, FALL_AT, END_AT = 60, 300, 480
STAGES = [(STEP_AT, 1), (FALL_AT - STEP_AT, 4), (END_AT - FALL_AT, 0.25)]
FLOOR, CEILING, TARGET_S = 1, 20, 1
SETTLED_AT = (STEP_AT + FALL_AT) / 2


def measure() -> Table:
    with empty_site() as site:
        bounds = ("--floor", str(FLOOR), "--ceiling", str(CEILING), "--queue-target", f"{TARGET_S}s")
        site.run("fleet", "add", MODEL, "--command", paced.COMMAND, "--slots", str(paced.PACE.slots), *bounds)
        site.await_ready(FLOOR)
        calls, counts = asyncio.run(_run(site))
        scalings = site.fleet()["scalings"]
    changes = [next(same) for _, same in groupby(counts, key=lambda sample: sample[1])]
    during_peak = [call for call in calls if STEP_AT <= call.request.arrival_s < FALL_AT]
    # The time to the first token is never less than the queue time.
    late = [
        call.request.arrival_s + call.first_token_s for call in during_peak if call.first_token_s > TARGET_S
    ]
    targets = [
        at_most(
            "seconds from the step until the last late request was served",
            max([STEP_AT, *late]) - STEP_AT,
            30,
        ),
        at_most("the most replicas", max(count for _, count in counts), 7),
        at_most(
            "changes in the second half of the peak", sum(SETTLED_AT < at < FALL_AT for at, _ in changes), 0
        ),
        at_most("replicas at the end", counts[-1][1], FLOOR),
        at_most(f"failed or wrong, of {len(calls):,}", sum(bool(c.error or c.is_wrong()) for c in calls), 0),
    ]
    rows: list[Row] = [{"second": round(at), "replica processes": count} for at, count in changes]
    method = f"Seconds, and replicas' worth of load: {STAGES}. Replicas start in {paced.START_S} s."
    return Table(
        method, rows, targets, [f"{s['before']} to {s['after']}: {s['reason']}" for s in scalings[::-1]]
    )


async def _run(site: Site) -> tuple[list[Call], list[tuple[float, int]]]:
    counts, began = [], time.monotonic()
    load = asyncio.create_task(replay(site.router, traffic(STAGES), timeout_s=120, max_open=2000))
    while not load.done():
        running = await asyncio.to_thread(lambda: paced.pids_among(site.router.server.family()))
        counts.append((time.monotonic() - began, len(running)))
        await asyncio.wait([load], timeout=0.5)
    return load.result(), counts
