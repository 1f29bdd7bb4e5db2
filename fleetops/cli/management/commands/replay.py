"""`fleetops replay`: sends a trace to a fleet through its router."""

import math
import os
import sys
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from tqdm import tqdm

from fleetops import durations
from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common, traffic_files
from fleetops.cli.flags.common import rounded
from fleetops.cli.remote import API_KEY_VARIABLE
from fleetops.errors import Refusal
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.models import DEFAULT_ROUTING
from fleetops.sizing.importers import read_traffic
from fleetops.sizing.loadgen import site_fleet
from fleetops.sizing.loadgen.client import RequestOutcome, TargetServer
from fleetops.sizing.loadgen.open_loop import MAX_OPEN, Replay, ReplaySummary, replay, summarize
from fleetops.sizing.loadgen.preflight import checked_key, checked_url
from fleetops.sizing.loadgen.profiling import ProfilePlan
from fleetops.sizing.loadgen.schedule import Length, Schedule
from fleetops.sizing.traffic.trace import Gauge
from fleetops.supervisor.signals import Interrupts

BAR = "{percentage:3.0f}% |{bar:20}| {desc}"
MAX_OPEN_LIMIT = 20_000
# A client that falls further behind schedule than this sends in bursts.
LATE_S = 0.25


class Command(base.SiteCommand):
    help = "Send a trace's requests to a fleet on schedule, and report queue times and latencies."
    example = "replay demo requests.csv --speed 10 --scale 0.1 --for 10m"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("fleet", metavar="FLEET")
        add("files", metavar="FILE", type=Path, nargs="+", help="traffic, in any form that `import` reads")
        speed = "run X times as fast, and so at X times the request rate"
        add("--speed", type=common.factor, default=1, metavar="X", help=speed)
        add("--scale", type=common.factor, default=1, metavar="X", help="send X times as many requests")
        add("--for", type=common.seconds, default=math.inf, metavar="10m", help="stop sending after this")
        add("--skip", type=common.seconds, default=0, metavar="9h", help="start this far into the trace")
        add("--seed", type=common.count_up_to(2**32, 0), default=0, metavar="N", help="the random seed")
        for part in ("prompt", "output"):
            either = parser.add_mutually_exclusive_group().add_argument
            for flag, verb in ((f"--{part}-tokens", "replace"), (f"--max-{part}-tokens", "cap")):
                either(flag, type=common.tokens, metavar="N", help=f"{verb} the trace's {part} token counts")
        limit = "skip a request if this many are already open (default: %(default)s)"
        add("--max-open", type=common.count_up_to(MAX_OPEN_LIMIT), default=MAX_OPEN, metavar="N", help=limit)
        add("--queue-target", type=common.seconds, metavar="1s", help="to report on (default: the fleet's)")
        add("--site", metavar="URL", help=f"a site on another host; needs {API_KEY_VARIABLE}")
        traffic_files.add_hints(parser)
        base.add_json(parser)
        base.add_actor(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["site"] is None:
            super().handle(*args, **options)
            return
        key = checked_key(os.environ.get(API_KEY_VARIABLE, ""))
        if not key or options["actor"]:
            raise Refusal(f"With --site, set {API_KEY_VARIABLE} to a key with 'infer', and leave out --as.")
        server = TargetServer(checked_url(options["site"]), key, options["fleet"])
        schedule, target_s = _schedule(options), options["queue_target"] or _published_target_s(server)
        (interrupts := Interrupts()).catch()
        self._report(_send(server, schedule, interrupts, options), target_s, options)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        fleet = fleet_named(options["fleet"])
        site_fleet.check_routed(actor, fleet)
        schedule = _schedule(options)
        target_s = options["queue_target"] or fleet.decision_in_force().queue_target_s
        # Catch signals before the key is created, so that it is always revoked.
        (interrupts := Interrupts()).catch()
        with site_fleet.through_router(actor, fleet) as server:
            run = _send(server, schedule, interrupts, options)
        self._report(run, target_s, options)

    def _report(self, run: Replay, target_s: float, options: dict[str, Any]) -> None:
        summary = summarize(run, target_s)
        if options["json"]:
            self.write_json(asdict(summary))
        else:
            self._describe(summary)
        if run.stopped:
            self.stdout.flush()
            raise KeyboardInterrupt

    def _describe(self, summary: ReplaySummary) -> None:
        write = self.stdout.write
        unfinished = f", {summary.unfinished:,} still open when it was stopped" if summary.stopped else ""
        write(
            f"Sent {summary.sent:,} in {durations.describe(summary.elapsed_s)}: "
            f"{summary.answered:,} answered, "
            f"{summary.refused:,} refused, {summary.failed:,} failed{unfinished}."
        )
        for reason, count in summary.reasons.items():
            write(f"  {count:,} with {reason}")
        if summary.within_target is not None:
            share = math.floor(summary.within_target * 1000) / 10
            write(f"Answered within the queue target of {summary.queue_target_s:g} s: {share:g}%.")
        times = {
            "queue time": summary.queue_s,
            "TTFT": summary.first_token_s,
            "latency": summary.latency_s,
            "sent late by": summary.lateness_s,
        }
        rows = [(name, *map(durations.describe, astuple(each))) for name, each in times.items() if each]
        if rows:
            write()
            self.write_table([(" ", "MEAN", "MEDIAN", "P99", "MAX"), *rows])
        if summary.unsent:
            write(f"{summary.unsent:,} more were skipped at --max-open, and are in none of these figures.")
        if summary.shortened:
            write(f"{summary.shortened:,} were shortened to fit the model's context.")
        if summary.lateness_s and summary.lateness_s.p99 > LATE_S:
            write("This client fell behind and sent in bursts. Lower the rate, or run it on another host.")


def _schedule(options: dict[str, Any]) -> Schedule:
    return Schedule(
        read_traffic(options["files"], traffic_files.hints_in(options)),
        speed=options["speed"],
        scale=options["scale"],
        seed=options["seed"],
        skip_s=options["skip"],
        limit_s=options["for"],
        prompt=Length(options["prompt_tokens"], options["max_prompt_tokens"]),
        output=Length(options["output_tokens"], options["max_output_tokens"]),
    )


def _published_target_s(server: TargetServer) -> float:
    url = f"{server.url.removesuffix('/v1')}/api/fleets/{quote(server.model, safe=':')}/"
    with suppress(httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError):
        answer = httpx2.get(url, headers={"Authorization": f"Bearer {server.key}"}, timeout=30)
        return float(answer.json()["decision"]["body"]["queue_target_s"])
    print("The site does not show this fleet's queue target. Set it with --queue-target.", file=sys.stderr)
    return DEFAULT_ROUTING.queue_target_s


def _announce(schedule: Schedule, options: dict[str, Any]) -> None:
    lines = list(schedule.trace.notes)
    for part, gauge, default in (
        ("prompt", Gauge.PROMPT_TOKENS, ProfilePlan.prompt_tokens),
        ("output", Gauge.OUTPUT_TOKENS, ProfilePlan.output_tokens),
    ):
        if not (schedule.has(gauge) or options[f"{part}_tokens"] or options[f"max_{part}_tokens"]):
            lines.append(f"The trace has no {part} tokens, so each request has {default} (--{part}-tokens).")
    lines.append(
        f"Sending about {schedule.expected:,.0f} requests to {options['fleet']} in "
        f"{durations.describe(schedule.duration_s)}: "
        f"{rounded(schedule.expected / schedule.duration_s)} a second, "
        f"and {rounded(schedule.peak_per_s)} at the peak. Ctrl-C stops it, and reports."
    )
    print(*lines, sep="\n", file=sys.stderr)


def _send(
    server: TargetServer, schedule: Schedule, interrupts: Interrupts, options: dict[str, Any]
) -> Replay:
    def show(run: Replay) -> None:
        outcomes, due = run.outcomes, len(run.results)
        bar.set_description_str(
            f"{due - outcomes[RequestOutcome.UNSENT]:,} sent, {due - outcomes.total():,} open, "
            f"{outcomes[RequestOutcome.REFUSED]:,} refused, {outcomes[RequestOutcome.FAILED]:,} failed",
            refresh=False,
        )
        bar.update(min(run.elapsed_s, schedule.duration_s) - bar.n)

    _announce(schedule, options)
    interval_s = 0.2 if sys.stderr.isatty() else 5
    with tqdm(total=schedule.duration_s, bar_format=BAR, delay=1, mininterval=interval_s, miniters=0) as bar:
        return replay(
            server, schedule, max_open=options["max_open"], stop=lambda: interrupts.count, on_tick=show
        )
