"""Redis, and what the hosts say there."""

import os
import time
from collections.abc import Callable
from importlib.metadata import version

from django.conf import settings
from redis import RedisError, ResponseError

from fleetops.doctor.findings import Findings, fault, ok, warning
from fleetops.fleets.controller import heartbeat
from fleetops.fleets.snapshot import Outage
from fleetops.invocation import command_line
from serving.protocol import node_reports, redis_keys
from serving.protocol.redis_clients import cause_of, connect, shared_time
from serving.protocol.routing_table import live_routers

OLDEST_REDIS = 6
SLOW_MS = 5
NEARLY_FULL = 0.8
# A task of the control loop expires after two seconds, by the clock of the host that takes it.
MAX_SKEW_S = 1
HOT_C = 88
SET_CLOCK = "Keep every host's clock set: timedatectl set-ntp true"


def redis() -> Findings:
    try:
        client = connect(settings.REDIS_URL)
        trip_ms = 1000 * min(_time_s(client.ping) for _ in range(5))
    except (RedisError, ValueError, TypeError) as error:
        private = f"It is the site's own, and starts with it: {command_line('up')}"
        remedy = "Start it, or correct REDIS_URL." if os.environ.get("REDIS_URL") else private
        yield fault(f"Redis cannot be used ({cause_of(error)}).", remedy)
        return
    try:
        client.eval(redis_keys.with_names("return redis.call('PUBLISH', DOCTOR, '')"), 0)
    except ResponseError as error:
        yield fault(f"Redis refuses a script that publishes ({error}).", "Allow its user +@all ~* &*.")
    try:
        info = client.info()
    except ResponseError:
        yield ok(f"Redis answers in {trip_ms:.1f} ms, and does not say how it is set up.")
        return
    name = (
        f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    )
    yield ok(f"{name} answers in {trip_ms:.1f} ms.")
    if int(str(info["redis_version"]).partition(".")[0]) < OLDEST_REDIS:
        yield fault("It is too old.", f"Upgrade it to version {OLDEST_REDIS} or newer.")
    if info.get("cluster_enabled") or info.get("role") == "slave":
        yield fault("It is a cluster, or a read-only replica.", "Give REDIS_URL a single primary.")
    if info.get("rdb_last_bgsave_status") == "err":
        yield fault("It cannot save to disk, and so may refuse writes.", 'It need not save. Set: save ""')
    if info.get("maxmemory") and info["maxmemory_policy"] != "noeviction":
        yield warning("It may evict the counts of slots.", "Set: maxmemory-policy noeviction")
    for used, limit in (("used_memory", "maxmemory"), ("connected_clients", "maxclients")):
        if info.get(limit) and info[used] > NEARLY_FULL * info[limit]:
            yield warning(f"It is near its {limit}: {info[used]:,} of {info[limit]:,}.", f"Raise {limit}.")
    if trip_ms > SLOW_MS:
        yield warning("Every request waits for that round trip.", "Run Redis nearer to the web hosts.")


def processes() -> Findings:
    client = connect(settings.REDIS_URL)
    if heartbeat.read(client) is None:
        yield fault(Outage.CONTROLLER, "Start `up` or `control`. If it is running, read its worker's log.")
    elif settings.HOME.secret_key.exists() and not heartbeat.shares_the_secret(client):
        remedy = "Copy one host's to the others, and restart them."
        yield fault("This host's secret_key is not the control loop's, so logins do not carry over.", remedy)
    if not (routers := live_routers(client)):
        yield fault("No web worker is running.", "Start `up` or `web`, with this REDIS_URL.")
    else:
        yield ok(f"Web workers running: {routers}.")


def clocks() -> Findings:
    client = connect(settings.REDIS_URL)
    before, shared, after = time.time(), shared_time(client), time.time()
    ahead = {"This host": (before + after) / 2 - shared}
    ahead |= {
        f"The node {name}": report.clock_ahead_s for name, report in node_reports.read_all(client).items()
    }
    wrong = {name: seconds for name, seconds in ahead.items() if abs(seconds) > MAX_SKEW_S + after - before}
    for name, seconds in wrong.items():
        yield fault(
            f"{name} is {abs(seconds):,.1f} s {'ahead of' if seconds > 0 else 'behind'} Redis.", SET_CLOCK
        )
    if not wrong:
        yield ok(f"This host and the nodes are within {MAX_SKEW_S} s of Redis.")


def node_software_and_gpus() -> Findings:
    for name, report in node_reports.read_all(connect(settings.REDIS_URL)).items():
        if report.version not in ("", own := version("fleetops")):
            yield warning(
                f"{name} runs fleetops {report.version}, and this host {own}.", "Upgrade the older."
            )
        for gpu in report.gpus:
            if (gpu.temperature_c or 0) >= HOT_C:
                text = f"GPU {gpu.selector} of {name} is at {gpu.temperature_c} °C, where it slows down."
                yield warning(text, f"Drain the node, and check its cooling: fleetops node drain {name}")


def _time_s(call: Callable[[], object]) -> float:
    began = time.monotonic()
    call()
    return time.monotonic() - began
