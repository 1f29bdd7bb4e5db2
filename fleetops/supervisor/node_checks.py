"""What `node` checks before it starts anything: the way to Redis, its own address, and its name."""

import ipaddress
import os
import re
import secrets
import socket
from urllib.parse import parse_qs, urlsplit

from fleetops.errors import Refusal
from fleetops.fleets.models import LOCAL_NODE, NAME_PATTERN
from fleetops.home import Home
from fleetops.supervisor import preflight
from serving.protocol import node_reports
from serving.protocol.redis_clients import connect
from serving.system.files import write_private

REDIS_PORT = 6379
EXAMPLE = "redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS"


def checked_redis_url() -> str:
    if not (url := os.environ.get("REDIS_URL")):
        raise Refusal(
            f"A node joins through the site's Redis. Set REDIS_URL to the site's own, like {EXAMPLE}."
        )
    preflight.check_outside_redis(url, "Start it, or correct REDIS_URL.")
    parts = urlsplit(url)
    is_guarded = parts.password or {"password", "ssl_certfile"} & parse_qs(parts.query).keys()
    if not is_guarded and not ipaddress.ip_address(own_address(url)).is_loopback:
        raise Refusal(
            "This Redis asks for no password, so anyone who can reach it could give the node orders. "
            f"Set its requirepass, and write REDIS_URL like {EXAMPLE}."
        )
    return url


def own_address(redis_url: str) -> str:
    """The one from which this host reaches Redis."""
    parts = urlsplit(redis_url)
    if parts.scheme == "unix":
        return "127.0.0.1"
    with socket.create_connection((parts.hostname or "localhost", parts.port or REDIS_PORT), 5) as connection:
        return str(connection.getsockname()[0])


def checked_address(given: str) -> str:
    host = given.strip().removeprefix("[").removesuffix("]")
    try:
        is_usable = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        is_usable = bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", host))
    if not is_usable:
        raise Refusal(
            f"--advertise takes the name or address by which the site reaches this host, not {given!r}."
        )
    return host


def identity_of(home: Home) -> str:
    """Of this home on this host, so that hosts that share a disk image differ."""
    file = home.path / "identity"
    if not file.exists():
        write_private(file, secrets.token_hex(8).encode())
    return f"{file.read_text().strip()}@{socket.gethostname()}"


def checked_name(given: str | None, identity: str, redis_url: str) -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).strip("-")[:50] or "node"
    name = f"{host}-{identity[:4]}" if given is None else given
    if name == LOCAL_NODE or not re.fullmatch(NAME_PATTERN, name):
        raise Refusal(
            f"{name!r} cannot name a node. Use up to 64 letters, digits, '.', '_', ':' and '-'. "
            f"{LOCAL_NODE!r} is the site's own."
        )
    if (other := node_reports.read(connect(redis_url), name)) and other.identity != identity:
        raise Refusal(f"The node at {other.address} is called {name} already. Choose another --name.")
    return name


def check_only_up(identity: str, redis_url: str) -> None:
    if (other := node_reports.read(connect(redis_url), LOCAL_NODE)) and other.identity not in ("", identity):
        raise Refusal(
            f"An `up` on {other.identity.partition('@')[2]} uses this Redis already. "
            "On more hosts, run `web`, `control` and `node`; for another site, use another database number."
        )
