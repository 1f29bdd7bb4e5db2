"""Parses --bind, and opens the socket on which the site listens."""

import errno
import ipaddress
import re
import socket

from fleetops.errors import Refusal

HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\s]+)):(?P<port>[0-9]{1,5})")


def parse_bind(bind: str) -> tuple[str, int]:
    match = HOST_AND_PORT.fullmatch(bind)
    if not match or int(match["port"]) > 65535:
        raise Refusal(f"--bind {bind!r} is not HOST:PORT. Write it like 127.0.0.1:8000.")
    return match["ipv6"] or match["host"], int(match["port"])


def listen(host: str, port: int) -> socket.socket:
    """The supervisor keeps the socket open, so that connections wait while gunicorn restarts."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise Refusal(
                f"Port {port} is in use on {host}. Free it, or choose another with --bind HOST:PORT."
            ) from None
        raise Refusal(
            f"Cannot listen on {host}:{port}: {error}. Choose another with --bind HOST:PORT."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    return f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
