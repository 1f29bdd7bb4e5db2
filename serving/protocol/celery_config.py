"""Celery's settings, shared by the site and its nodes."""

import socket
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from celery.signals import setup_logging

from serving.protocol.redis_clients import TIMEOUT_S
from serving.system import logs

# An idle worker only listens, so without keepalives it would not notice that its connection had been cut.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")

setup_logging.connect(logs.configure)


def celery_settings(redis_url: str) -> dict[str, Any]:
    """Translates REDIS_URL: Celery writes a Unix socket, a database number and TLS differently."""
    parts = urlsplit(redis_url)
    query, tls = dict(parse_qsl(parts.query)), {}
    options: dict[str, Any] = {"socket_connect_timeout": TIMEOUT_S}
    if parts.scheme == "unix":
        url = f"redis+socket://{parts.netloc}{parts.path}?virtual_host={query.get('db', '0')}"
    else:
        url = f"redis://{parts.netloc}/{query.get('db') or parts.path.strip('/') or 0}"
        known = {getattr(socket, name): value for name, value in KEEPALIVE.items() if hasattr(socket, name)}
        options |= {"socket_keepalive": True, "socket_keepalive_options": known}
    if parts.scheme == "rediss":
        tls = {name: query[name] for name in TLS_FILES if name in query}
    return {
        "broker_url": url,
        "broker_use_ssl": parts.scheme == "rediss" and {"ssl_cert_reqs": ssl.CERT_REQUIRED, **tls},
        "broker_transport_options": options,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "accept_content": ["json"],
        "task_ignore_result": True,
        "worker_enable_remote_control": False,
    }
