"""Every contestant, by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from benchmarks.router.contestants import haproxy, litellm, site, vllm_router
from benchmarks.router.contestants.entry import Router, Setup

Start = Callable[[Setup], AbstractContextManager[Router]]


def _fleetops(*flags: str) -> tuple[str, Start]:
    return "fleetops", partial(site.running, flags=flags)


def _haproxy(balance: str, with_maxconn: bool, queueing: str = haproxy.PATIENT) -> tuple[str, Start]:
    return "haproxy", partial(haproxy.running, balance=balance, with_maxconn=with_maxconn, queueing=queueing)


def _vllm_router(policy: str, *flags: str) -> tuple[str, Start]:
    return "vllm-router", partial(vllm_router.running, policy=policy, flags=flags)


# cache_aware's defaults, and thresholds that suit replicas of 8 slots and a long shared system prompt.
TUNED_CACHE_AWARE = {
    f"vllm-router-cache-aware-{share}-{apart}": _vllm_router(
        "cache_aware", *vllm_router.thresholds(share, apart)
    )
    for share, apart in ((0.3, 64), (0.3, 8), (0.8, 8))
}
# Each name's program, and how to start it.
CONTESTANTS: dict[str, tuple[str, Start]] = {
    "fleetops": _fleetops(),
    "fleetops-round-robin": _fleetops("--policy", "round-robin"),
    "fleetops-least-connections": _fleetops("--policy", "least-connections"),
    "haproxy-roundrobin": _haproxy("roundrobin", with_maxconn=False),
    "haproxy-roundrobin-maxconn": _haproxy("roundrobin", with_maxconn=True),
    "haproxy-leastconn-maxconn": _haproxy("leastconn", with_maxconn=True),
    "haproxy-short-queue": _haproxy("leastconn", with_maxconn=True, queueing=haproxy.SHORT_QUEUE),
    "vllm-router-round-robin": _vllm_router("round_robin"),
    "vllm-router-power-of-two": _vllm_router("power_of_two"),
    "vllm-router-cache-aware": _vllm_router("cache_aware", *vllm_router.SHORTEST_QUEUE),
    "vllm-router-random": _vllm_router("random"),
    "vllm-router-sticky-least-loaded": _vllm_router("sticky_least_loaded"),
    "vllm-router-consistent-hash": _vllm_router("consistent_hash"),
    **TUNED_CACHE_AWARE,
    "pinning": (
        "haproxy",
        partial(haproxy.running, balance="roundrobin", with_maxconn=False, queueing=haproxy.PINNED),
    ),
    "litellm": ("litellm", litellm.running),
}
FOR_OVERHEAD = ["fleetops", "vllm-router-round-robin", "haproxy-roundrobin", "litellm"]
FOR_BALANCING = [
    "fleetops",
    "haproxy-leastconn-maxconn",
    "haproxy-roundrobin-maxconn",
    "haproxy-roundrobin",
    "vllm-router-cache-aware",
    "vllm-router-power-of-two",
    "vllm-router-round-robin",
    "litellm",
]
FOR_CACHING = [
    "fleetops",
    "pinning",
    "vllm-router-consistent-hash",
    "vllm-router-sticky-least-loaded",
    "vllm-router-power-of-two",
    *TUNED_CACHE_AWARE,
]


def running(name: str, setup: Setup) -> AbstractContextManager[Router]:
    _, start = CONTESTANTS[name]
    return start(setup)


def is_peer(name: str) -> bool:
    program, _ = CONTESTANTS[name]
    return program != "fleetops"
