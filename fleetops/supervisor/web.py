"""The web server of `up` or `web`: its public URL, its reload, and whether it answers."""

import os
import socket
from contextlib import suppress

import httpx2
from django.conf import settings

from fleetops.supervisor import address, programs
from fleetops.supervisor.children import Children
from fleetops.supervisor.signals import Interrupts, say

# How long a killed supervisor's web server may finish its requests, while the next one waits for the port.
LEFTOVER_DRAIN_S = 30


class WebServer:
    def __init__(self, listener: socket.socket, workers: int) -> None:
        self.program = programs.web(listener.fileno(), workers)
        bound_url = os.environ["FLEETOPS_BOUND_URL"] = address.url_of(listener)
        if not address.is_loopback(listener):
            os.environ["FLEETOPS_ANY_HOST"] = "1"
        self.url = os.environ.get("FLEETOPS_PUBLIC_URL", "").rstrip("/") or bound_url
        self._client = httpx2.Client(base_url=bound_url, timeout=1, trust_env=False)

    def reload_if_asked(self, children: Children, interrupts: Interrupts) -> None:
        if not interrupts.take_reload():
            return
        say("Starting a new web server beside the old one.")
        if children.replace(self.program, _has_a_worker, lambda: interrupts.count > 0):
            say("The new web server is serving. The old one is finishing its requests.")
        else:
            say(f"The new web server did not start, so the old one stays. {children.where_logged('web')}")

    def answers(self, path: str) -> bool:
        with suppress(httpx2.HTTPError):
            response = self._client.get(path, headers={"Host": "localhost", "Connection": "close"})
            return response.status_code == 200
        return False


def _has_a_worker(pid: int) -> bool:
    with suppress(OSError):
        return bool(settings.HOME.web_pid_file.read_text() == str(pid))
    return False
