"""`fleetops advise`: recommends a size for a fleet's traffic, or for traffic files."""

import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from django.utils import timezone
from tqdm import tqdm

from fleetops.access.models import Scope, User
from fleetops.access.permissions import permitted_fleets, require
from fleetops.cli import base
from fleetops.cli.flags import common, replica_kinds, traffic_files
from fleetops.errors import Refusal
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.models import DAY_S, DEFAULT_ROUTING, Fleet
from fleetops.fleets.proposals import MAX_REPLICAS
from fleetops.sizing.advice import comparison_messages, explanations, messages, tables
from fleetops.sizing.advice.advisor import advise
from fleetops.sizing.advice.comparison import Comparer, ReplicaKind
from fleetops.sizing.advice.facts import FleetFacts
from fleetops.sizing.advice.fleet_inputs import inputs_for
from fleetops.sizing.advice.inputs import inputs_of
from fleetops.sizing.advice.options import CYCLES, AdviceOptions
from fleetops.sizing.advice.results import Advice
from fleetops.sizing.advice.runs import create_run
from fleetops.sizing.importers import read_traffic
from fleetops.sizing.performance.engine_model import Basis
from fleetops.sizing.performance.profiles import read_profile
from fleetops.sizing.prometheus.polling import await_backfill
from fleetops.sizing.simulation.fleet_model import Routing, Size
from fleetops.sizing.simulation.hpa import parse_hpa
from fleetops.terminal import command_line
from fleetops.thread.advice_report import report
from fleetops.thread.comparison_report import comparison_report

BAR = "{l_bar}{bar}| {elapsed}"
SIMULATE = {"all": True, "windows": False}


class Command(base.SiteCommand):
    help = "Recommend how many replicas some traffic needs, by simulating fixed, hybrid and autoscaled sizes."
    example = "advise requests.csv --cold-start 70s --queue-target 1s --report advice.html"
    # They are written as soon as the files are read, and not repeated among the advice's sources.
    notes_on_files: tuple[str, ...] = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("subjects", nargs="+", metavar="FLEET_OR_FILE", help="a fleet, or traffic files to add together")
        add("--scale", type=float, default=1, metavar="X", help="multiply the traffic by X")
        add("--max-replicas", type=int, metavar="N", help="consider no more than N replicas")
        add("--price", type=float, metavar="P", help="the price of a replica-hour, in any currency")
        add(
            "--reserved-price",
            type=float,
            metavar="P",
            help="that price if reserved: says how many to reserve",
        )
        add("--cycles", type=int, default=CYCLES, metavar="N", help=f"how many to use (default: {CYCLES})")
        add("--report", type=Path, metavar="FILE", help="also write an HTML report, with charts")
        add("--seed", type=int, default=0, metavar="N", help="the simulation's random seed (default: 0)")
        add("--simulate", choices=list(SIMULATE), help="all requests, or sampled windows (default: by size)")
        add = parser.add_argument_group("to override what is measured or assumed").add_argument
        add("--queue-target", type=common.seconds, metavar="1s", help="99%% should wait less than this")
        first_token = "99%% should get a first token sooner; none removes it"
        add("--first-token-target", type=target, metavar="2s", help=first_token)
        add("--token-target", type=target, metavar="50ms", help="99%% should average less between tokens")
        add("--cold-start", type=common.seconds, metavar="70s", help="how long a replica takes to be ready")
        add("--slots", type=int, metavar="N", help="how many requests a replica serves at once")
        add("--service-time", type=common.seconds, metavar="6s", help="how long a request occupies a slot")
        add("--kv-tokens", type=int, metavar="N", help="how many tokens fit in a replica's KV cache")
        sources = "a file from `profile --output`, `vllm bench serve`, guidellm or aiperf; repeatable"
        add("--profile", type=Path, action="append", metavar="FILE", help=sources)
        add = parser.add_argument_group("for replicas that fleetops does not run").add_argument
        add("--present", type=size, metavar="N[-M]", help="how many replicas served the traffic")
        add("--routing", choices=[each.value for each in Routing], help="how requests reach the replicas")
        hpa = "autoscale by a Kubernetes HPA: waiting, running, requests, kv-cache or rate, for a replica"
        add("--hpa", metavar="waiting=5", help=hpa)
        replica_kinds.add_kinds(parser)
        add = parser.add_argument_group("with files").add_argument
        add("--cycle", type=common.seconds, metavar="1d", help="the length of one full period of the traffic")
        add("--fleet", metavar="NAME", help="the fleet to name in the `decide` command")
        traffic_files.add_hints(parser)
        base.add_json(parser)
        base.add_actor(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if (path := options["report"]) and not path.expanduser().absolute().parent.is_dir():
            raise Refusal(f"Cannot write {path}: there is no such folder.")
        paths = [Path(each).expanduser() for each in options["subjects"]]
        if path and any(each.exists() and path.exists() and path.samefile(each) for each in paths):
            raise Refusal(f"--report would overwrite {path}, which is the traffic. Choose another name.")
        if len(paths) == 1 and _is_fleet(options["subjects"][0]):
            super().handle(*args, **options)
            return
        advice_options, kinds = _advice_options(options), replica_kinds.kinds_in(options)
        target_s = advice_options.queue_target_s or DEFAULT_ROUTING.queue_target_s
        hints = traffic_files.hints_in(options, queue_target_s=target_s)
        facts = FleetFacts(
            options["fleet"] or "", options["cycle"] or DAY_S, hints.time_zone, options["present"]
        )
        trace = read_traffic(paths, hints)
        if not options["json"]:
            self.notes_on_files = trace.notes
            self.stdout.write("\n- ".join(trace.notes) + "\n\n")
        inputs_with = partial(inputs_of, trace, facts=facts)
        comparer = Comparer(inputs_with, advice_options)
        if len(kinds) > 1:
            self._compare(comparer, kinds, options)
            return
        advice_options = comparer.options_for(kinds[0]) if kinds else advice_options
        with _progress_bar() as progress:
            advice = advise(inputs_with(advice_options), advice_options, progress)
        self._report(advice, options, on_site=False)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        fleet = fleet_named(options["subjects"][0])
        require(
            actor,
            Scope.DECIDE if fleet.id in permitted_fleets(actor, Scope.DECIDE) else Scope.METRICS,
            fleet.id,
        )
        if given := [name for name in ("cycle", "fleet", *traffic_files.HINTS) if options[name]]:
            raise Refusal(f"--{given[0].replace('_', '-')} is for files, and {fleet} is a fleet.")
        if fleet.backend.routed_here and (given := [name for name in ("routing", "hpa") if options[name]]):
            raise Refusal(
                f"--{given[0]} is for replicas that something else runs, and this site runs {fleet}."
            )
        if options["present"] and not options["present"].fixed:
            raise Refusal(
                "For a fleet, --present is the one number of replicas that served its imported traffic."
            )
        advice_options, kinds = _advice_options(options), replica_kinds.kinds_in(options)
        await_backfill(fleet, self.stderr.write)
        comparer = Comparer(partial(inputs_for, fleet, now=timezone.now()), advice_options)
        if len(kinds) > 1:
            self._compare(comparer, kinds, options)
            return
        advice_options = comparer.options_for(kinds[0]) if kinds else advice_options
        with _progress_bar() as progress:
            advice = create_run(fleet, advice_options, progress)
        self._report(advice, options, on_site=True)

    def _compare(self, comparer: Comparer, kinds: list[ReplicaKind], options: dict[str, Any]) -> None:
        with _progress_bar() as progress:
            results = comparer.compare(kinds, progress)
        sentence, advice = comparison_messages.sentence(results), comparison_messages.any_advice(results)
        if options["json"]:
            cheapest = comparison_messages.cheapest(results)
            self.write_json({"kinds": list(map(asdict, results)), "cheapest": cheapest, "sentence": sentence})
        else:
            if advice:
                self.stdout.write(f"Window: {messages.window(advice)}.")
            self._write_lists(comparison_messages.notes(results))
            self._write_tables(comparison_messages.table(results))
            remarks = (comparison_messages.LEGEND, messages.caution(advice)) if advice else ()
            self._write_paragraphs(*remarks, sentence)
        _save_report(partial(comparison_report, results), advice, options)

    def _report(self, advice: Advice, options: dict[str, Any], *, on_site: bool) -> None:
        words = messages.decide_line(advice)
        line = None
        if words:
            words += [f"--as={options['actor']}"] if options["actor"] else []
            line = command_line(*words) if on_site else shlex.join(["fleetops", *words])
        if options["json"]:
            self.write_json(asdict(advice) | {"sentence": messages.sentence(advice), "decide": line})
        else:
            self._write_text(advice, line)
        _save_report(partial(report, advice), advice, options)

    def _write_text(self, advice: Advice, line: str | None) -> None:
        write = self.stdout.write
        write(
            f"{explanations.replica(advice)}\nWindow: {messages.window(advice)}.\n{messages.method(advice)}\n"
        )
        sources = [*advice.sources, *explanations.limits(advice)]
        self._write_lists([("From the data", sources), ("Assumed", advice.assumptions)])
        write(f"\n{explanations.check(advice)}")
        self._write_tables(
            tables.check_table(advice),
            tables.plans_table(advice),
            tables.latency_table(advice),
            tables.costs_table(advice),
        )
        is_estimate = advice.system.pace.basis == Basis.ESTIMATED
        self._write_paragraphs(
            messages.caution(advice),
            messages.sentence(advice),
            " ".join(explanations.reach(advice)),
            advice.reservation.text if advice.reservation and line else "",
            "Use this size only for replicas with that model and those GPUs." if is_estimate and line else "",
            line,
        )

    def _write_lists(self, lists: list[tuple[str, list[str]]]) -> None:
        for heading, items in lists:
            if items := [each for each in items if each not in self.notes_on_files]:
                self.stdout.write("\n".join([f"\n{heading}:", *(f"- {each}" for each in items)]))

    def _write_tables(self, *each_table: tables.Table) -> None:
        for headings, *rows in filter(None, each_table):
            self.stdout.write("")
            self.write_table([[each.upper() for each in headings], *rows])

    def _write_paragraphs(self, *paragraphs: str | None) -> None:
        for paragraph in filter(None, paragraphs):
            self.stdout.write(f"\n{paragraph}")


def _save_report(render: Callable[[str], str], advice: Advice | None, options: dict[str, Any]) -> None:
    if path := options["report"]:
        title = (advice and advice.fleet) or ", ".join(Path(each).name for each in options["subjects"])
        try:
            path.expanduser().write_text(render(title), "utf-8")
        except OSError as error:
            raise Refusal(f"Cannot write {path}: {error.strerror}.") from None


def size(text: str) -> Size:
    if found := re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip()):
        floor, ceiling = int(found[1]), int(found[2] or found[1])
        if floor <= ceiling <= MAX_REPLICAS:
            return Size(floor, ceiling)
    raise ArgumentTypeError(
        f"{text!r} is not a size like 4, or a floor and a ceiling like 2-6, up to {MAX_REPLICAS:,}"
    )


def target(text: str) -> float:
    return 0 if text == "none" else common.seconds(text)


def _is_fleet(subject: str) -> bool:
    """Whether the argument names a fleet. A file of that name takes precedence, but a folder does not."""
    if Path(subject).expanduser().is_file() or "/" in subject:
        return False
    try:
        base.require_site()
    except Refusal:
        raise Refusal(f"There is no file {subject}, and no site here that could have such a fleet.") from None
    if not Fleet.objects.live().last_named(subject):
        raise Refusal(f"There is no file and no fleet named {subject}. `fleet list` shows the fleets.")
    return True


def _advice_options(options: dict[str, Any]) -> AdviceOptions:
    present, seconds = (
        options["present"],
        ("queue_target", "first_token_target", "token_target", "cold_start", "service_time"),
    )
    return AdviceOptions(
        **{name: options[name] for name in ("scale", "max_replicas", "price", "cycles", "slots", "seed")},
        **{f"{name}_s": options[name] for name in seconds},
        reserved_price=options["reserved_price"],
        kv_tokens=options["kv_tokens"],
        served_by=present.floor if present and present.fixed else None,
        routing=options["routing"] and Routing(options["routing"]),
        hpa=None if options["hpa"] is None else parse_hpa(options["hpa"]),
        every_request=SIMULATE.get(options["simulate"]),
        profile=read_profile(options["profile"]) if options["profile"] else None,
    )


@contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    with tqdm(total=1, desc="Simulating", bar_format=BAR, disable=None, leave=False) as bar:

        def move_to(share: float) -> None:
            if not bar.disable and share > bar.n + 0.005:
                bar.update(share - bar.n)

        yield move_to
