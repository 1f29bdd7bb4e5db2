"""Checks Redis, and what the hosts report through it: their processes, clocks, versions and GPUs."""

import os
import time
from collections.abc import Callable
from importlib.metadata import version

from django.conf import settings
from redis import RedisError, ResponseError

from fleetops.doctor.findings import Findings, fault, ok, warning
from fleetops.fleets.controller import heartbeat
from fleetops.fleets.snapshot import Outage
from fleetops.terminal import command_line
from serving.protocol import node_reports, redis_keys
from serving.protocol.redis_clients import cause_of, connect, shared_time
from serving.protocol.routing_table import live_routers

OLDEST_REDIS = 6
SLOW_MS = 5
NEARLY_FULL = 0.8
# A controller task expires after two seconds, by the clock of the host that receives it.
MAX_SKEW_S = 1
HOT_C = 88
SET_CLOCK = "Synchronize every host's clock: timedatectl set-ntp true"


def redis() -> Findings:
    try:
        client = connect(settings.REDIS_URL)
        ping_ms = 1000 * min(_time_s(client.ping) for _ in range(5))
    except (RedisError, ValueError, TypeError) as error:
        own_redis = f"The site runs its own Redis. Start the site: {command_line('up')}"
        remedy = "Start Redis, or correct REDIS_URL." if os.environ.get("REDIS_URL") else own_redis
        yield fault(f"Redis cannot be used ({cause_of(error)}).", remedy)
        return
    try:
        client.eval(redis_keys.with_names("return redis.call('PUBLISH', DOCTOR, '')"), 0)
    except ResponseError as error:
        yield fault(f"Redis refuses a script that publishes ({error}).", "Give its ACL user +@all ~* &*.")
    try:
        info = client.info()
    except ResponseError:
        yield ok(f"Redis answers in {ping_ms:.1f} ms, but refuses INFO, so its settings were not checked.")
        return
    name = "Valkey" if "valkey_version" in info else "Redis"
    yield ok(f"{name} {info[f'{name.lower()}_version']} answers in {ping_ms:.1f} ms.")
    if int(str(info["redis_version"]).partition(".")[0]) < OLDEST_REDIS:
        yield fault("Redis is too old.", f"Upgrade it to version {OLDEST_REDIS} or newer.")
    if info.get("cluster_enabled") or info.get("role") == "slave":
        yield fault("Redis is a cluster or a read-only replica.", "Point REDIS_URL at a single primary.")
    if info.get("rdb_last_bgsave_status") == "err":
        yield fault("Redis cannot save to disk, so it may refuse writes.", 'Turn saving off: save ""')
    if info.get("maxmemory") and info["maxmemory_policy"] != "noeviction":
        yield warning("Redis may evict the slot counts.", "Set: maxmemory-policy noeviction")
    for used, limit in (("used_memory", "maxmemory"), ("connected_clients", "maxclients")):
        if info.get(limit) and info[used] > NEARLY_FULL * info[limit]:
            yield warning(f"Redis is near its {limit}: {info[used]:,} of {info[limit]:,}.", f"Raise {limit}.")
    if ping_ms > SLOW_MS:
        yield warning("Every request waits for that round trip.", "Run Redis nearer to the web hosts.")


def processes() -> Findings:
    client = connect(settings.REDIS_URL)
    if heartbeat.read(client) is None:
        yield fault(Outage.CONTROLLER, "Start `up` or `control`. If it is running, read its worker's log.")
    elif settings.HOME.secret_key.exists() and not heartbeat.shares_the_secret(client):
        remedy = "Copy one host's secret_key to the others, and restart them."
        yield fault(
            "This host's secret_key differs from the controller's, so logins do not carry over.", remedy
        )
    if not (routers := live_routers(client)):
        yield fault("No web worker is running.", "Start `up` or `web`, with this REDIS_URL.")
    else:
        yield ok(f"Web workers running: {routers}.")


def clocks() -> Findings:
    client = connect(settings.REDIS_URL)
    before, shared, after = time.time(), shared_time(client), time.time()
    ahead = {"This host": (before + after) / 2 - shared}
    for name, report in node_reports.read_all(client).items():
        ahead[f"The node {name}"] = report.clock_ahead_s
    skewed = {name: seconds for name, seconds in ahead.items() if abs(seconds) > MAX_SKEW_S + after - before}
    for name, seconds in skewed.items():
        direction = "ahead of" if seconds > 0 else "behind"
        yield fault(f"{name} is {abs(seconds):,.1f} s {direction} Redis.", SET_CLOCK)
    if not skewed:
        yield ok(f"This host and the nodes are within {MAX_SKEW_S} s of Redis.")


def node_software_and_gpus() -> Findings:
    for name, report in node_reports.read_all(connect(settings.REDIS_URL)).items():
        if report.version not in ("", own := version("fleetops")):
            yield warning(
                f"{name} runs fleetops {report.version}, and this host {own}.", "Upgrade the older one."
            )
        for gpu in report.gpus:
            if (gpu.temperature_c or 0) >= HOT_C:
                text = f"GPU {gpu.selector} of {name} is at {gpu.temperature_c} °C, where it slows down."
                yield warning(text, f"Drain the node, and check its cooling: fleetops node drain {name}")


def _time_s(call: Callable[[], object]) -> float:
    began = time.monotonic()
    call()
    return time.monotonic() - began
