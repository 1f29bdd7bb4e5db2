"""The web server on its socket, under `up` or `web`."""

import os
import socket
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from django.conf import settings

from fleetops.supervisor import address, programs
from fleetops.supervisor.children import Children
from fleetops.supervisor.signals import Interrupts, say


class WebServer:
    def __init__(self, listener: socket.socket, workers: int) -> None:
        self._program = programs.web(listener.fileno(), workers)
        self._bound_url = os.environ["FLEETOPS_BOUND_URL"] = address.url_of(listener)
        if not address.is_loopback(listener):
            os.environ["FLEETOPS_ANY_HOST"] = "1"
        self.url = os.environ.get("FLEETOPS_PUBLIC_URL", "").rstrip("/") or self._bound_url

    def start(self, children: Children) -> None:
        children.start(self._program)

    def reload_if_asked(self, children: Children, interrupts: Interrupts) -> None:
        if not interrupts.take_reload():
            return
        say("Starting a new web server beside the old.")
        if children.replace(self._program, _is_serving, lambda: interrupts.count > 0):
            say("The new web server serves. The old one finishes its requests.")
        else:
            say(f"The new web server did not start, so the old one serves on. {children.where_logged('web')}")

    def answers(self, path: str) -> bool:
        web = HTTPConnection(urlsplit(self._bound_url).netloc, timeout=1)
        try:
            web.request("GET", path, headers={"Host": "localhost"})
            return web.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            web.close()


def _is_serving(pid: int) -> bool:
    with suppress(OSError):
        return bool(settings.HOME.serving.read_text() == str(pid))
    return False
