"""Measures useful work, recovery and reported demand, when callers overload a fleet, time out and retry."""

import math
import multiprocessing
import random
import shlex
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, count
from statistics import mean, median_low

import uvloop

from benchmarks.report import Row, Table, Target, at_least, at_most, percentile, progress, within
from benchmarks.router import cores
from benchmarks.router.clients import calibration, impatient
from benchmarks.router.clients.arrivals import poisson
from benchmarks.router.clients.calls import Request
from benchmarks.router.clients.impatient import Call, Callers
from benchmarks.router.contestants import lineup
from benchmarks.router.contestants.entry import Setup
from benchmarks.router.contestants.site_reports import Point, Reports, reporting_site
from benchmarks.router.options import Options
from benchmarks.router.upstreams import engines
from benchmarks.router.upstreams.steps import Engine

CONTESTANTS = ["fleetops", "haproxy-leastconn-maxconn", "haproxy-short-queue", "vllm-router-cache-aware"]
REPLICAS = 2
ENGINE = Engine(alpha_ms=25, max_num_seqs=12)
OUTPUT_TOKENS = (40, 120)
# As shares of the fleet's capacity.
LIGHT_LOAD, HIGH_LOAD, LIGHT_KEY_LOAD = 0.3, 3, 0.1
LIGHT_S, HIGH_S, AFTER_S, CLOSED_LOOP_S = 15, 90, 45, 10
WINDOW_S = 10
# The answers to the overload's first calls cannot come sooner.
RAMP_S = 3
NORMAL_WAIT_S = 1
WATCH_EVERY_S = 5
SETUP_S = 5
MAX_LATENESS_S = 0.2


@dataclass(frozen=True)
class Case:
    stream: bool = False
    is_plain: bool = False
    keys: int = 1
    has_light_key: bool = False
    fleet_flags: tuple[str, ...] = ()


CASES = {
    "openai": Case(),
    "streamed": Case(stream=True),
    "max-wait": Case(fleet_flags=("--max-wait", "5s")),
    "plain": Case(is_plain=True),
    "many-keys": Case(keys=200),
    "light-key": Case(has_light_key=True),
}


@dataclass(frozen=True)
class Load:
    # Output tokens a second, of all the replicas.
    capacity: float
    high_s: float

    @property
    def ends_s(self) -> float:
        return LIGHT_S + self.high_s

    def calls(self, case: Case) -> list[Call]:
        chance, rate = random.Random(0), self.capacity / mean(OUTPUT_TOKENS)
        stages = [(LIGHT_S, LIGHT_LOAD * rate), (self.high_s, HIGH_LOAD * rate), (AFTER_S, LIGHT_LOAD * rate)]
        arrivals = [(each, False) for each in poisson(stages, chance)]
        if case.has_light_key:
            arrivals += [(each, True) for each in poisson([(self.ends_s, LIGHT_KEY_LOAD * rate)], chance)]
        return [
            Call(serial, arrival_s, chance.randint(*OUTPUT_TOKENS), is_light)
            for serial, (arrival_s, is_light) in enumerate(sorted(arrivals))
        ]

    def is_normal(self, call: Call) -> bool:
        """It was answered at its first attempt, and not much later than its work takes on a full replica."""
        work_s = call.output_tokens * REPLICAS * ENGINE.max_num_seqs / self.capacity
        waited_s = call.answered_s - call.arrival_s - call.lateness_s - work_s
        return call.attempts == 1 and waited_s <= NORMAL_WAIT_S


@dataclass
class Run:
    name: str
    case: Case
    callers: Callers
    # A peer has none.
    reports: Reports | None
    calls: list[Call] = field(default_factory=list)
    offers: list[int] = field(default_factory=list)
    # In Unix time.
    started_at: float = 0


def measure(contestants: list[str], options: Options) -> Table:
    # Peers meet only the first case, unless others are named.
    for_peers = options.chosen_cases(CASES, default=["openai"])
    entries = [
        (contestant, case)
        for contestant in contestants
        for case in (for_peers if lineup.is_peer(contestant) else options.chosen_cases(CASES, list(CASES)))
    ]
    load = Load(_capacity(), options.high_s or HIGH_S)
    rows: list[Row] = []
    targets, notes = [], []
    for batch in options.batches(entries):
        with ExitStack() as stack:
            runs = [_prepare(contestant, case, stack) for contestant, case in batch]
            progress(f"overload: {'; '.join(run.name for run in runs)}")
            busy = _send(runs, load)
            for run in runs:
                if percentile((each.lateness_s for each in run.calls), 99) > MAX_LATENESS_S:
                    notes.append(f"**Do not trust {run.name}**: its callers lacked CPU. Lower --at-once.")
                row, its_targets = callers_results(run, load)
                if run.reports:
                    reported, reported_targets = _site_results(run, run.reports, load)
                    row |= reported
                    targets += its_targets + reported_targets
                rows.append(row | {"all cores, % busy": busy})
    rate = load.capacity / mean(OUTPUT_TOKENS)
    return Table(
        f"{REPLICAS} replicas of {ENGINE.max_num_seqs} slots answered {rate:.1f} requests a second in a "
        f"closed loop. Calls arrive at random: at {LIGHT_LOAD:.0%} of that for {LIGHT_S} s, at "
        f"{HIGH_LOAD:.0%} for {load.high_s:g} s, and at {LIGHT_LOAD:.0%} for {AFTER_S} s. Each takes 1 to 3 "
        f"s, has a timeout of {impatient.TIMEOUT_S} s and is retried twice. Answers count by their length, "
        "when the caller has them whole. A call is normal if its first attempt is answered with at most "
        f"{NORMAL_WAIT_S} s of waiting; the fleet is normal again once every later call is. True demand is "
        "the work of the calls that arrived, each counted once, in replicas. The cores are measured during "
        "the overload.",
        rows,
        targets,
        notes,
    )


def _capacity() -> float:
    def requests() -> Iterator[Request]:
        chance = random.Random(1)
        for serial in count():
            yield Request(serial, 0, impatient.PROMPT_TOKENS, chance.randint(*OUTPUT_TOKENS), stream=False)

    with engines.stand_in(ENGINE) as port:
        closed_loop = calibration.output_tokens_per_s(
            port, requests(), ENGINE.max_num_seqs + 2, CLOSED_LOOP_S
        )
        return REPLICAS * uvloop.run(closed_loop)


def _prepare(contestant: str, case_name: str, stack: ExitStack) -> Run:
    name, case, reports = f"{contestant}, {case_name}", CASES[case_name], None
    if lineup.is_peer(contestant):
        ports = [stack.enter_context(engines.stand_in(ENGINE, "--metrics")) for _ in range(REPLICAS)]
        router = stack.enter_context(lineup.running(contestant, Setup(ports, ENGINE.max_num_seqs, workers=2)))
        keys = [router.key]
    elif contestant == "fleetops":
        # The fleet launches them, because it offers no higher ceiling for a list of servers.
        fleet = ["--command", shlex.join(engines.stand_in_command(ENGINE, "--metrics")), *case.fleet_flags]
        fleet += ["--fixed", str(REPLICAS), "--slots", str(ENGINE.max_num_seqs), "--cycle", "60s"]
        reports = stack.enter_context(reporting_site(*fleet, keys=case.keys))
        reports.await_ready(REPLICAS)
        router, keys = reports.site.router, reports.keys
    else:
        raise SystemExit(f"overload runs fleetops with its default policy, so leave out {contestant}.")
    return Run(name, case, Callers(router.port, keys, router.key, case.stream, case.is_plain), reports)


def _send(runs: list[Run], load: Load) -> float:
    """Sends each run's calls from a process of its own. Returns how busy the cores were in the overload."""
    with multiprocessing.get_context("fork").Pool(len(runs)) as pool:
        start_at, started_at = time.monotonic() + SETUP_S, time.time() + SETUP_S
        sending = pool.starmap_async(
            impatient.send, [(run.callers, load.calls(run.case), start_at) for run in runs]
        )
        time.sleep(SETUP_S + LIGHT_S)
        cores.percent_busy_since_last_asked()
        # The ceiling is read in the last two thirds, when an operator would have been called.
        time.sleep(load.high_s / 3)
        while time.monotonic() + WATCH_EVERY_S < start_at + load.ends_s:
            for run in runs:
                run.offers.append((run.reports and run.reports.offered_ceiling()) or 0)
            time.sleep(WATCH_EVERY_S)
        busy = mean(cores.percent_busy_since_last_asked())
        for run, calls in zip(runs, sending.get(), strict=True):
            run.calls, run.started_at = calls, started_at
        pool.close()
        pool.join()
    return busy


def callers_results(run: Run, load: Load) -> tuple[Row, list[Target]]:
    answered = sorted(
        (each for each in run.calls if each.answered_s < math.inf), key=lambda each: each.answered_s
    )
    times_s = [each.answered_s for each in answered]
    tokens = [0, *accumulate(each.output_tokens for each in answered)]

    def percent_of_capacity(since_s: float, until_s: float) -> float:
        done = tokens[bisect_left(times_s, until_s)] - tokens[bisect_left(times_s, since_s)]
        return 100 * done / (load.capacity * (until_s - since_s))

    starts_s = range(LIGHT_S + RAMP_S, int(load.ends_s) - WINDOW_S + 1)
    windows = [(percent_of_capacity(at, at + WINDOW_S), at - LIGHT_S) for at in starts_s]
    worst, worst_from_s = min(windows) if windows else (None, None)
    last_abnormal_s = max((each.arrival_s for each in run.calls if not load.is_normal(each)), default=0)
    recovery_s = max(0, last_abnormal_s - load.ends_s)
    in_overload = [
        each.answered_s - each.arrival_s for each in answered if LIGHT_S < each.arrival_s < load.ends_s
    ]
    row: Row = {
        "contestant": run.name,
        "answers, % of capacity": percent_of_capacity(LIGHT_S + RAMP_S, load.ends_s),
        f"in the worst {WINDOW_S} s": worst,
        "which began at, s": worst_from_s,
        "normal again after, s": recovery_s if recovery_s < AFTER_S - 2 else f"over {AFTER_S - 2}",
        "answered in p50, s": percentile(in_overload, 50) if in_overload else None,
        "calls": len(run.calls),
        "failed calls": len(run.calls) - len(answered),
        "failed attempts": _failed_attempts(run),
        "client's lateness p99, ms": percentile((1000 * each.lateness_s for each in run.calls), 99),
    }
    targets = [
        at_least(f"{run.name}: answers in the worst {WINDOW_S} s, % of capacity", worst, 90),
        at_most(f"{run.name}: seconds until normal again", recovery_s, 10),
    ]
    if run.case.has_light_key:
        normal = 100 * mean(load.is_normal(each) for each in run.calls if each.is_light)
        targets.append(at_least(f"{run.name}: the light key's normal calls, %", normal, 95))
    return row, targets


def _failed_attempts(run: Run) -> int:
    return sum(each.attempts - (each.answered_s < math.inf) for each in run.calls)


def _site_results(run: Run, reports: Reports, load: Load) -> tuple[Row, list[Target]]:
    since, until = run.started_at + LIGHT_S, run.started_at + load.ends_s

    def true_demand(begins: float, ends: float) -> float:
        tokens = sum(
            each.output_tokens for each in run.calls if begins <= run.started_at + each.arrival_s < ends
        )
        return REPLICAS * tokens / (load.capacity * (ends - begins))

    def during_overload(points: Sequence[Point]) -> tuple[float | None, float | None]:
        """Returns the mean of the points that lie within the overload, and the truth for the same time."""
        if not (inside := [each for each in points if since <= each.begins and each.ends <= until]):
            return None, None
        return mean(each.value for each in inside), mean(true_demand(*each[:2]) for each in inside)

    failed = reports.scrape_after(sum(each.attempts for each in run.calls))(
        "requests_total", outcome="failed"
    )
    shapes, truth = reports.signed_demand(until), true_demand(since, until)
    signed, charted = during_overload(shapes), during_overload(reports.charted_demand(REPLICAS))
    peak = max((each.value for each in shapes), default=None)
    true_peak = max((true_demand(*each[:2]) for each in shapes), default=None)
    offer = median_low(run.offers) if run.offers else 0
    enough = round(truth)
    row: Row = {
        "failed, by the site": failed,
        "true demand": truth,
        "signed": signed[0],
        "on the dashboard": charted[0],
        "ceiling offered": f"{offer} ({min(run.offers)} to {max(run.offers)})" if any(run.offers) else None,
    }
    return row, [
        within(
            f"{run.name}: the site's failures, over the failed attempts", failed, _failed_attempts(run), 0.15
        ),
        within(f"{run.name}: signed demand, over the truth", *signed, 0.15),
        within(f"{run.name}: signed peak of demand, over the true peak", peak, true_peak, 0.15),
        within(f"{run.name}: the dashboard's demand, over the truth", *charted, 0.15),
        Target(
            f"{run.name}: ceiling offered", f"{enough} to {enough + 2}", offer, enough <= offer <= enough + 2
        ),
    ]
