"""Simulates several hosts on one machine, as network namespaces on an isolated bridge."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self


def why_unavailable() -> str:
    """Why network namespaces cannot be made here, or an empty string if they can."""
    if not shutil.which("ip") or os.geteuid():
        return "Network namespaces need Linux, root and iproute2."
    try:
        with Network() as network:
            network.add_host()
    except subprocess.CalledProcessError as error:
        return f"Network namespaces cannot be made here: {error.stderr.strip()}"
    return ""


@dataclass(frozen=True)
class Host:
    # The name of the namespace, and of its veth interface on the bridge.
    name: str
    address: str
    bridge: str

    @property
    def prefix(self) -> tuple[str, ...]:
        """The prefix that runs a command on this host."""
        return ("ip", "netns", "exec", self.name)

    def cut_off(self) -> None:
        """Drops the host's packets, without closing any connection."""
        _ip(f"link set {self.name} nomaster")

    def heal(self) -> None:
        _ip(f"link set {self.name} master {self.bridge}")

    def pids(self) -> set[int]:
        return set(map(int, _ip(f"netns pids {self.name}").split()))


class Network:
    def __init__(self) -> None:
        self._bridge = f"fleet{secrets.token_hex(3)}"
        # RFC 2544 sets these addresses aside for benchmarks.
        self._subnet = f"198.18.{secrets.randbelow(256)}"
        self._hosts = 0
        self._made = ExitStack()
        # The real host's address on the bridge.
        self.address = f"{self._subnet}.1"

    def __enter__(self) -> Self:
        with ExitStack() as made:
            _ip(f"link add {self._bridge} type bridge")
            made.callback(_ip, f"link delete {self._bridge}")
            # Otherwise the bridge would take a host's MAC address, and change it when that host is cut off.
            _ip(f"link set {self._bridge} address 02:00:{secrets.token_bytes(4).hex(':')} up")
            _ip(f"address add {self.address}/24 dev {self._bridge}")
            self._made = made.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._made.close()

    def add_host(self) -> Host:
        self._hosts += 1
        host = Host(f"{self._bridge}-{self._hosts}", f"{self._subnet}.{self._hosts + 1}", self._bridge)
        _ip(f"netns add {host.name}")
        self._made.callback(_ip, f"netns delete {host.name}")
        _ip(f"link add {host.name} up type veth peer name eth0 netns {host.name}")
        for step in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(f"-n {host.name} {step}")
        host.heal()
        return host


def _ip(arguments: str) -> str:
    return subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True).stdout
