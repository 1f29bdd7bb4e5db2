"""The life of `node`: join, keep running, hand the replicas over, leave."""

import time
from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError

from fleetops.fleets.controller.dispatch import DRAIN_DEADLINE
from fleetops.fleets.controller.replica_set import LEAVING_TIMEOUT_S
from fleetops.home import Home
from fleetops.supervisor import node_checks, preflight, programs
from fleetops.supervisor.children import STOP_S, TICK_S, Children
from fleetops.supervisor.signals import Interrupts, announce, say
from serving.node import state_file
from serving.node.tasks import send_to_agent
from serving.protocol import node_reports
from serving.protocol.messages import NodeCommand, ReplicaState
from serving.protocol.redis_clients import connect, shared_time
from serving.router.metrics import per_second
from serving.system.units import describe_bytes

# With no sign of the site for this long, there is nobody to hand over to.
SITE_SILENCE_S = 10


@dataclass(frozen=True)
class NodeOptions:
    name: str | None
    advertise: str | None
    allow_commands: bool


class NodeSupervisor:
    def __init__(self, site_home: Home, options: NodeOptions) -> None:
        self._redis_url = url = node_checks.checked_redis_url()
        given = options.advertise
        address = node_checks.own_address(url) if given is None else node_checks.checked_address(given)
        # Apart from a site's files, so that one host can run both.
        self._home = home = Home(site_home.path / "node")
        site_home.create()
        home.create()
        preflight.note_redis(site_home)
        identity = node_checks.identity_of(home)
        name = node_checks.checked_name(options.name, identity, url)
        self._settings = programs.agent_settings(
            home, name, identity=identity, address=address, allow_commands=options.allow_commands
        )
        self._interrupts = Interrupts()

    def run(self) -> None:
        hurried = self._interrupts.hurried
        with preflight.sole_use_of(self._home, "node"):
            children = Children(self._home)
            self._interrupts.catch()
            try:
                if children.running():
                    say("The last `node` was killed. Replacing its processes, and keeping its replicas.")
                    children.stop(["worker", "keeper"], STOP_S, hurried)
                # Also if it is to stop: the replicas that it has adopted must be handed over.
                for program in programs.node(self._settings, self._redis_url):
                    children.start(program)
                self._supervise(children)
                self._hand_over(children)
            finally:
                children.stop(["worker", "keeper"], STOP_S, hurried)
                state_file.stop_all(self._settings.roster, self._settings.log_folder, STOP_S, hurried)
                with suppress(RedisError):
                    node_reports.forget(connect(self._redis_url), self._settings.node)
                say("Stopped.")

    def _supervise(self, children: Children) -> None:
        announced = False
        while not self._interrupts.count:
            self._tick(children)
            with suppress(RedisError):
                announced = announced or self._announce()

    def _announce(self) -> bool:
        settings = self._settings
        if (report := node_reports.read(connect(self._redis_url), settings.node)) is None:
            return False
        gpus = (
            ", ".join(f"{gpu.name} ({describe_bytes(gpu.memory_bytes)})" for gpu in report.gpus) or "no GPU"
        )
        say(f"It has {report.cores} cores, {describe_bytes(report.memory_bytes)} of memory, and {gpus}.")
        say(f"Its logs are in {self._home.logs}")
        if not self._site_is_running():
            say("No site is running on this Redis now. Check that the site has the same REDIS_URL.")
        announce(
            f"Node {settings.node} has joined, at {settings.address}. Ctrl-C moves its replicas and stops it."
        )
        return True

    def _hand_over(self, children: Children) -> None:
        say("Moving its replicas to other nodes. Ctrl-C again stops at once.")
        heard_at = time.monotonic()
        give_up_at = heard_at + LEAVING_TIMEOUT_S + DRAIN_DEADLINE.total_seconds()
        while (
            time.monotonic() < min(give_up_at, heard_at + SITE_SILENCE_S) and not self._interrupts.hurried()
        ):
            replicas = state_file.read(self._settings.roster)
            if replicas is not None and all(kept.report.state == ReplicaState.STOPPED for kept in replicas):
                return
            send_to_agent(str(self._settings.socket), NodeCommand(leave=True))
            with suppress(RedisError):
                heard_at = time.monotonic() if self._site_is_running() else heard_at
            self._tick(children)

    def _site_is_running(self) -> bool:
        redis = connect(self._redis_url)
        now = int(shared_time(redis))
        return per_second.read(redis, now - per_second.LONGEST_GAP_S - 1, now + 1)[1] > 0

    def _tick(self, children: Children) -> None:
        children.tend()
        time.sleep(TICK_S)
