"""The life of `up`: prepare, start, keep running, drain."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection
from django.utils import timezone
from redis import RedisError

from fleetops.errors import Refusal
from fleetops.fleets.backends.built_in import BuiltIn
from fleetops.fleets.controller.dispatch import DRAIN_DEADLINE
from fleetops.fleets.controller.reconcile import record_shutdown
from fleetops.fleets.models import LOCAL_NODE, Alert, Fleet, Replica
from fleetops.home import Home
from fleetops.storage import schema
from fleetops.supervisor import address, first_run, node_checks, preflight, programs
from fleetops.supervisor.children import STOP_S, TICK_S, Children
from fleetops.supervisor.signals import Interrupts, announce, say
from fleetops.supervisor.tiers import LEFTOVER_DRAIN_S
from fleetops.supervisor.web import WebServer
from serving.node import state_file
from serving.protocol import node_reports
from serving.protocol.messages import ReplicaState
from serving.protocol.redis_clients import connect

REDIS_START_S = 10
NEWS_S = 1


@dataclass(frozen=True)
class UpOptions:
    bind: str
    workers: int
    demo_model: str | None


class SiteSupervisor:
    def __init__(self, options: UpOptions) -> None:
        self._options = options
        self._home: Home = settings.HOME
        self._interrupts = Interrupts()
        self._hurried = self._interrupts.hurried
        self._is_only_up = self._has_started = False
        self._alerts_told: set[tuple[str, str]] = set()
        self._failures_told_until = timezone.now()

    def run(self) -> None:
        host, port = address.parse(self._options.bind)
        self._home.create()
        with preflight.sole_use_of(self._home):
            children = Children(self._home)
            self._interrupts.catch()
            try:
                self._take_over_and_serve(children, host, port)
            except KeyboardInterrupt:
                self._shut_down(children)
                # Not a return, which would wait for a download's threads to finish.
                os._exit(0)
            except BaseException:
                if self._has_started or self._interrupts.count:
                    self._shut_down(children)
                elif children.running() or state_file.read(programs.replica_state_file(self._home)):
                    say("What the last `up` left is still running. The next `up` takes it over.")
                raise
            self._shut_down(children)

    def _take_over_and_serve(self, children: Children, host: str, port: int) -> None:
        home = self._home
        redis = None if os.environ.get("REDIS_URL") else programs.private_redis(home)
        if redis is None:
            preflight.check_outside_redis(settings.REDIS_URL)
        if children.running():
            if port != preflight.last_port(home):
                # What is still serving must not be stopped for an address that cannot be had.
                address.listen(host, port).close()
            say(
                "The last `up` was killed. Replacing its processes, and keeping its replicas. "
                f"Its requests get {LEFTOVER_DRAIN_S} s to finish."
            )
            self._stop_services(children, LEFTOVER_DRAIN_S)
        if redis is None:
            node_checks.check_only_up(node_checks.identity_of(home), settings.REDIS_URL)
        self._is_only_up = True
        if self._interrupts.count:
            return
        with address.listen(host, port) as listener:
            web = WebServer(listener, self._options.workers)
            with self._interrupts.aborting():
                preflight.prepare_site(home, self._options.demo_model)
            self._has_started = True
            self._start(children, redis, web)
            self._supervise(children, web)

    def _start(self, children: Children, redis: programs.Program | None, web: WebServer) -> None:
        home = self._home
        say(f"Starting. The site's files are in {home.path}")
        if redis:
            children.start(redis)
            # Celery waits seconds before it tries a broker again.
            give_up_at = time.monotonic() + REDIS_START_S
            while time.monotonic() < give_up_at and not _redis_answers():
                time.sleep(0.02)
        own = {"seal_file": home.secret_key, "identity": node_checks.identity_of(home)}
        keeper = programs.agent_settings(home, LOCAL_NODE, **own)
        for program in programs.control_and_node(keeper, settings.REDIS_URL):
            children.start(program)
        web.start(children)

    def _supervise(self, children: Children, web: WebServer) -> None:
        announced, told_at = False, 0.0
        while not self._interrupts.count:
            children.tend()
            web.reload_if_asked(children, self._interrupts)
            try:
                # Asked first, so that a failure which settles a fleet is told before the announcement.
                settled = not announced and _fleets_have_settled()
                if not announced or time.monotonic() - told_at > NEWS_S:
                    self._tell_failures()
                    self._tell_alerts()
                    told_at = time.monotonic()
                if settled and _keeper_reports() and web.answers("/readyz"):
                    self._announce(web.url)
                    announced = True
            except (DatabaseError, InterfaceError):
                connection.close()
            time.sleep(TICK_S)

    def _announce(self, url: str) -> None:
        welcome = first_run.welcome(url)
        say(f"\n  Thread     {url}/\n  Dashboard  {url}/dashboard/\n  API        {url}/v1\n")
        if welcome:
            # Not to a log.
            print(welcome, flush=True)
        short = [f"{fleet} has {ready} of {size} replicas ready" for fleet, ready, size in _short_fleets()]
        but = f", but {' and '.join(short)}, for the reason above" if short else ""
        announce(f"fleetops is up{but}. Ctrl-C drains and stops it.")

    def _tell_failures(self) -> None:
        failed = Replica.objects.filter(failed=True, stopped_at__gt=self._failures_told_until)
        for replica in failed.select_related("fleet").order_by("stopped_at"):
            say(f"Replica {replica} of {replica.fleet} failed. {replica.reason}")
            self._failures_told_until = replica.stopped_at or self._failures_told_until

    def _tell_alerts(self) -> None:
        fleets = Fleet.objects.live().values_list("name", "alerts")
        current = {(name, kind): text for name, alerts in fleets for kind, text in alerts.items()}
        for name, kind in current.keys() - self._alerts_told:
            say(f"ATTENTION, {name}: {current[name, kind]}")
        self._alerts_told = set(current)

    def _shut_down(self, children: Children) -> None:
        say("Draining. Ctrl-C again stops at once.")
        self._stop_services(children, DRAIN_DEADLINE.total_seconds())
        state_file.stop_all(
            programs.replica_state_file(self._home), self._home.replica_logs, STOP_S, self._hurried
        )
        if self._is_only_up:
            self._note_shutdown()
        say("Stopped.")

    def _note_shutdown(self) -> None:
        # If this fails, the next start finds that the replicas have gone.
        with suppress(DatabaseError, InterfaceError, Refusal):
            if not schema.is_missing():
                schema.require_current()
                record_shutdown()
        if os.environ.get("REDIS_URL"):
            with suppress(RedisError):
                node_reports.forget(connect(settings.REDIS_URL), LOCAL_NODE)

    def _stop_services(self, children: Children, drain_s: float) -> None:
        # The web server goes first and alone: its requests need the others until they end.
        children.stop(["web"], drain_s, self._hurried)
        children.stop(["beat", "sizing", "advice", "worker", "keeper"], STOP_S, self._hurried)
        children.stop(["redis"], STOP_S, self._hurried)


def _redis_answers() -> bool:
    try:
        return bool(connect(settings.REDIS_URL).ping())
    except RedisError:
        return False


def _keeper_reports() -> bool:
    try:
        return node_reports.read(connect(settings.REDIS_URL), LOCAL_NODE) is not None
    except RedisError:
        return False


def _fleets_have_settled() -> bool:
    """True once each built-in fleet has its replicas, or has shown that it cannot."""
    stuck = {Alert.NO_ROOM, Alert.STEP_FAILED}
    trying = (fleet for fleet, _, _ in _short_fleets() if stuck.isdisjoint(fleet.alerts))
    latest = (fleet.replicas.order_by("ordered_at").last() for fleet in trying)
    return all(replica and replica.failed for replica in latest)


def _short_fleets() -> Iterator[tuple[Fleet, int, int]]:
    for fleet in Fleet.objects.live().filter(backend_spec__kind=BuiltIn.kind()):
        ready = fleet.replicas.live().filter(state=ReplicaState.READY).count()
        if ready < (size := fleet.decision_in_force().floor):
            yield fleet, ready, size
