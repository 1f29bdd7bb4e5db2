"""Compares the site's late requests with the clients', when --slots is far above what an engine runs."""

import asyncio
import json
import math
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import mean

import uvloop

from benchmarks.report import Row, Table, Target, at_least, at_most, progress, within
from benchmarks.router import cores
from benchmarks.router.clients import calibration
from benchmarks.router.clients.arrivals import poisson
from benchmarks.router.clients.calls import Call, Request
from benchmarks.router.clients.replay import errors_of, replay
from benchmarks.router.contestants.site_reports import Reports, Scrape, reporting_site
from benchmarks.router.loopback import url_of
from benchmarks.router.options import Options
from benchmarks.router.programs import path_of
from benchmarks.router.upstreams import engines
from benchmarks.router.upstreams.steps import Engine, Job

SLOTS_TIMES = 30
TARGET_S = 1
# In replicas.
LIGHT_LOAD, MILD_LOAD, HIGH_LOAD, CEILING = 0.4, 1.1, 2, 6
LIGHT_S, HIGH_S, CLOSED_LOOP_S, COLD_START_S = 15, 30, 8, 10
TIMEOUT_S = 300
WATCH_EVERY_S = 2


@dataclass(frozen=True)
class FullLength(Request):
    def body(self) -> dict[str, object]:
        return super().body() | {"ignore_eos": True}


@dataclass(frozen=True)
class Case:
    # A stand-in, which the fleet launches; or how to start a real server, which it is given.
    engine: Engine | Callable[[], AbstractContextManager[int]]
    # How many of these requests the engine runs at once.
    slots: int
    prompt_tokens: tuple[int, int] = (200, 600)
    output_tokens: tuple[int, int] = (40, 120)
    flags: tuple[str, ...] = ()
    stream: bool = True
    # A slow engine needs longer stages, for enough requests.
    stretch: float = 1
    high_load: float = HIGH_LOAD

    def requests(self, serials: Iterator[int]) -> Iterator[Request]:
        chance = random.Random(0)
        for serial in serials:
            lengths = chance.randint(*self.prompt_tokens), chance.randint(*self.output_tokens)
            yield FullLength(serial, 0, *lengths, self.stream, is_chat=False)


# A running request holds 450 tokens on average, and half of that is unused when the next does not fit.
KV_BOUND, KV_BOUND_SLOTS = Engine(kv_tokens=3840), 8
LIMITED = Engine(max_num_seqs=8)
LLAMA = Case(engines.llama_server, engines.LLAMA_SLOTS, (4, 12), (15, 45))
CASES = {
    "kv": Case(KV_BOUND, KV_BOUND_SLOTS, flags=("--metrics",)),
    "kv-silent": Case(KV_BOUND, KV_BOUND_SLOTS),
    "limit": Case(LIMITED, LIMITED.max_num_seqs, flags=("--metrics",)),
    "limit-silent": Case(LIMITED, LIMITED.max_num_seqs),
    "limit-silent-unstreamed": Case(LIMITED, LIMITED.max_num_seqs, stream=False),
    # Many waits are close to the target, so that calling every request late would not do.
    "kv-mild": Case(KV_BOUND, KV_BOUND_SLOTS, flags=("--metrics",), high_load=MILD_LOAD),
    "limit-silent-mild": Case(LIMITED, LIMITED.max_num_seqs, high_load=MILD_LOAD),
    "llama": replace(LLAMA, engine=partial(engines.llama_server, "--metrics")),
    "llama-silent": LLAMA,
    # Each request takes two blocks, and vLLM keeps one back.
    "vllm": Case(engines.vllm, (engines.VLLM_BLOCKS - 1) // 2, (125, 150), (20, 50), stretch=3),
}


@dataclass
class Run:
    name: str
    reports: Reports
    requests: list[Request]
    idle_first_token_s: Callable[[Request], float]
    # Only a stand-in keeps a record.
    record: Path | None
    calls: list[Call] = field(default_factory=list)
    scrapes: list[Scrape] = field(default_factory=list)

    async def send(self) -> None:
        load = asyncio.create_task(
            replay(self.reports.site.router, self.requests, TIMEOUT_S, len(self.requests))
        )
        while not (await asyncio.wait([load], timeout=WATCH_EVERY_S))[0]:
            self.scrapes.append(await asyncio.to_thread(self.reports.scrape))
        self.calls = load.result()


def measure(options: Options) -> Table:
    names = options.chosen_cases(CASES, default=[name for name in CASES if name != "vllm" or options.vllm])
    stand_ins = [name for name in names if isinstance(CASES[name].engine, Engine)]
    # A real engine fills a core, so it runs alone.
    batches = [*options.batches(stand_ins), *([name] for name in names if name not in stand_ins)]
    # A missing program ends the run before anything is measured.
    for program in {"vllm" if name == "vllm" else "llama-server" for name in names if name not in stand_ins}:
        path_of(program)
    high_s = options.high_s or HIGH_S
    rows: list[Row] = []
    targets, notes = [], []
    for batch in batches:
        progress(f"engine-queue: {', '.join(batch)}")
        with ExitStack() as stack:
            runs = [_prepare(name, high_s, stack) for name in batch]
            for run in runs:
                run.reports.await_ready(1)
            cores.percent_busy_since_last_asked()
            uvloop.run(_send_all(runs))
            busy = mean(cores.percent_busy_since_last_asked())
            for run in runs:
                row, its_targets = _results(run)
                rows.append(row | {"all cores, % busy": busy})
                targets += its_targets
                if errors := errors_of(run.calls):
                    notes.append(f"Errors in {run.name}: {errors}.")
    return Table(
        f"--slots is {SLOTS_TIMES} times what the engine runs at once. Requests arrive at random, at "
        f"{LIGHT_LOAD:.0%} of one replica's measured capacity for {LIGHT_S} s, and then at {HIGH_LOAD:.0%} "
        f"for {high_s:g} s (vLLM: {CASES['vllm'].stretch:g} times as long). Stand-ins autoscale from 1 to "
        f"{CEILING}, and take {COLD_START_S} s to start. A real engine is one server, so the site can only "
        f"ask for more. A request is late if it failed, or its first token took {TARGET_S} s longer than on "
        "an idle server. An unstreamed one is late if the engine began it that long after it was sent. The "
        "engine's record also counts the time for which a request was preempted.",
        rows,
        targets,
        [f"In the mild cases, the high load is {MILD_LOAD:.0%}.", *notes],
    )


def _prepare(name: str, high_s: float, stack: ExitStack) -> Run:
    case, record = CASES[name], None
    with ExitStack() as calibrating:
        if isinstance(case.engine, Engine):
            port = calibrating.enter_context(engines.stand_in(case.engine))
            record = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="router-benchmark-")), "record"
            )
            command = engines.stand_in_command(case.engine, *case.flags, f"--record={record}")
            fleet = ["--command", engines.after_a_wait(command, COLD_START_S)]
            fleet += ["--floor", "1", "--ceiling", str(CEILING)]
        else:
            port = stack.enter_context(case.engine())
            fleet = ["--url", f"{url_of(port)}/v1", "--fixed", "1"]
        samples = case.requests(count(1_000_000))
        idle_s = uvloop.run(calibration.idle_first_token(port, list(islice(samples, 100))))
        closed_loop = calibration.output_tokens_per_s(port, samples, case.slots + 2, CLOSED_LOOP_S)
        capacity = uvloop.run(closed_loop) / mean(case.output_tokens)

    stages = [
        (case.stretch * LIGHT_S, LIGHT_LOAD * capacity),
        (case.stretch * high_s, case.high_load * capacity),
    ]
    arrivals = zip(poisson(stages, random.Random(1)), case.requests(count()), strict=False)
    requests = [replace(request, arrival_s=arrival_s) for arrival_s, request in arrivals]
    fleet += ["--slots", str(SLOTS_TIMES * case.slots), "--queue-target", f"{TARGET_S}s"]
    return Run(name, stack.enter_context(reporting_site(*fleet)), requests, idle_s, record)


async def _send_all(runs: list[Run]) -> None:
    await asyncio.gather(*(run.send() for run in runs))


def _results(run: Run) -> tuple[Row, list[Target]]:
    case, jobs = CASES[run.name], _jobs_in(run.record)

    def until_it_ran_s(call: Call) -> float:
        job = jobs.get(str(call.request.serial))
        return job.scheduled_at - call.due_at - call.lateness_s if job and job.scheduled_at else math.inf

    def seen_s(call: Call) -> float:
        if not case.stream:
            return until_it_ran_s(call)
        return call.first_token_s - call.lateness_s - run.idle_first_token_s(call.request)

    def recorded_s(call: Call) -> float:
        return until_it_ran_s(call) + jobs[str(call.request.serial)].preempted_s

    def late_by(waited_s: Callable[[Call], float]) -> int:
        return sum(bool(call.error) or waited_s(call) > TARGET_S for call in run.calls)

    replicas = run.reports.site.fleet()["replicas"]
    learned = [f"{each['slots']} ({each['limit']})" for each in replicas if each.get("limit")]
    last = run.reports.scrape_after(len(run.calls))
    late, counted = late_by(seen_s), last("late_requests_total")
    needed = max(each("needed_replicas") for each in run.scrapes)
    reached = max(each("replicas", state="ready") for each in run.scrapes)
    failed = sum(bool(call.error) for call in run.calls)
    row: Row = {
        "case": run.name,
        "requests": len(run.calls),
        "late, by the clients": late,
        "by the engine's record": late_by(recorded_s) if run.record else None,
        "by the site": counted,
        "mean wait, s": mean(max(0, seen_s(call)) for call in run.calls if not call.error),
        "mean wait by the site, s": last.mean("queue_time_seconds"),
        "replicas asked for": needed,
        "replicas reached": reached,
        "true slots": case.slots,
        "slots learned": ", ".join(learned) or None,
        "failed": failed,
    }
    # A mild load may end before a replica that was asked for has started.
    must_grow = run.record and case.high_load == HIGH_LOAD
    how, replicas_seen = ("reached", reached) if must_grow else ("asked for", needed)
    return row, [
        within(f"{run.name}: late by the site, over late by the clients", counted, late, 0.15),
        at_least(f"{run.name}: replicas {how}", replicas_seen, 2),
        at_most(f"{run.name}: failed requests", failed, 0),
    ]


def _jobs_in(record: Path | None) -> dict[str, Job]:
    """Of a request's attempts, returns the last."""
    jobs = [Job(**json.loads(line)) for line in record.read_text().splitlines()] if record else []
    return {job.name: job for job in sorted(jobs, key=lambda job: job.arrived_at)}
