"""Two nodes in network namespaces. One is cut off under load, and then healed."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import psutil

from benchmarks.fleet import paced
from benchmarks.fleet.network import Host, Network, why_unavailable
from benchmarks.fleet.site import Site, empty_site, traffic
from benchmarks.processes import PYTHON, Server
from benchmarks.report import Row, Table, at_most
from benchmarks.router.clients.calls import Call
from benchmarks.router.clients.replay import replay
from benchmarks.router.contestants.site import Commands
from benchmarks.router.upstreams.wire import MODEL
from benchmarks.services import Redis

SIZE, LOAD = 4, 2
CUT_AT, HEALED_AT, END_AT = 15, 75, 120


def measure() -> Table:
    if reason := why_unavailable():
        raise SystemExit(reason)
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        hosts = [network.add_host(), network.add_host()]
        joined = {"REDIS_URL": stack.enter_context(Redis(network.address)).url}
        site = stack.enter_context(empty_site(joined))
        site.run("node", "drain", "local")
        for host in hosts:
            _start_node(stack, host, joined)
        flags = ("--command", paced.COMMAND, "--slots", str(paced.PACE.slots), "--fixed", str(SIZE))
        site.run("fleet", "add", MODEL, *flags)
        site.await_ready(SIZE)
        calls, restored_s, drained_s = asyncio.run(_run(site, hosts[1]))
        known = {replica["pid"] for replica in site.fleet()["replicas"]}
        running = paced.pids_among([psutil.Process(pid) for host in hosts for pid in host.pids()])
    row: Row = {
        "requests": len(calls),
        "streams resumed": sum(len(call.fingerprints) > 1 for call in calls),
        "streams ended by an error": sum(bool(call.error and call.text) for call in calls),
        "slowest, s": max(call.latency_s for call in calls if not call.error),
        "cut to size restored, s": restored_s,
        "healed to surplus gone, s": drained_s,
    }
    targets = [
        at_most("failed with no output", sum(bool(call.error and not call.text) for call in calls), 0),
        at_most("wrong", sum(call.is_wrong() for call in calls), 0),
        at_most("replicas more or fewer than decided, at the end", abs(len(known) - SIZE), 0),
        at_most("orphans", len(running - known), 0),
    ]
    return Table(f"{SIZE} paced replicas, half full. The cut lasts {HEALED_AT - CUT_AT} s.", [row], targets)


def _start_node(stack: ExitStack, host: Host, joined: dict[str, str]) -> None:
    variables = Commands(stack.enter_context(TemporaryDirectory())).variables | joined
    command = [*host.prefix, *PYTHON, "fleetops", "node", "--name", host.name, "--allow-commands"]
    node = stack.enter_context(Server(command, variables))
    node.wait_until(lambda: "has joined" in node.output)


async def _run(site: Site, cut_host: Host) -> tuple[list[Call], float | None, float | None]:
    began = time.monotonic()
    load = asyncio.create_task(replay(site.router, traffic([(END_AT, LOAD)]), timeout_s=120, max_open=2000))

    async def seconds_until(
        condition: Callable[[Counter[tuple[bool, str]]], bool], by: float
    ) -> float | None:
        since = time.monotonic()
        while time.monotonic() < began + by:
            replicas = (await asyncio.to_thread(site.fleet))["replicas"]
            if condition(Counter((each["node"] == cut_host.name, each["state"]) for each in replicas)):
                return time.monotonic() - since
        return None

    await asyncio.sleep(CUT_AT)
    cut_host.cut_off()
    restored_s = await seconds_until(lambda states: states[False, "ready"] == SIZE, HEALED_AT)
    await asyncio.sleep(began + HEALED_AT - time.monotonic())
    cut_host.heal()
    drained_s = await seconds_until(lambda states: states.total() == SIZE, END_AT)
    return await load, restored_s, drained_s
