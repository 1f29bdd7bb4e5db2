"""The lives of `web` and `control`: the parts of `up`, each by itself, on any number of hosts."""

import os
import time

from django.conf import settings
from django.db import connection

from fleetops.errors import Refusal
from fleetops.fleets.controller.dispatch import DRAIN_DEADLINE
from fleetops.home import Home
from fleetops.record.log import open_record
from fleetops.supervisor import address, preflight, programs
from fleetops.supervisor.children import STOP_S, TICK_S, Children
from fleetops.supervisor.signals import Interrupts, announce, say
from fleetops.supervisor.web import WebServer

# How long what a killed supervisor left may go on draining, while the next one waits for the port.
LEFTOVER_DRAIN_S = 30


def run_web(bind: str, workers: int) -> None:
    host, port = address.parse(bind)
    interrupts = Interrupts()
    with preflight.sole_use_of(_prepared_home(), "web"):
        children = Children(settings.HOME, "web")
        interrupts.catch()
        children.stop(["web"], LEFTOVER_DRAIN_S, interrupts.hurried)
        try:
            if not interrupts.count:
                _serve(children, interrupts, host, port, workers)
        finally:
            if children.running():
                say("Draining. Ctrl-C again stops at once.")
            children.stop(["web"], DRAIN_DEADLINE.total_seconds(), interrupts.hurried)
        say("Stopped.")


def _serve(children: Children, interrupts: Interrupts, host: str, port: int, workers: int) -> None:
    with address.listen(host, port) as listener:
        web, announced = WebServer(listener, workers), False
        preflight.share_settings(settings.HOME)
        web.start(children)
        while not interrupts.count:
            children.tend()
            web.reload_if_asked(children, interrupts)
            if not announced and (announced := web.answers("/healthz")):
                announce(f"The web server is up, at {address.url_of(listener)}")
            time.sleep(TICK_S)


def run_control() -> None:
    interrupts, wanted = Interrupts(), programs.control()
    names = [program.name for program in wanted]
    with preflight.sole_use_of(_prepared_home(), "control"):
        children = Children(settings.HOME, "control")
        interrupts.catch()
        try:
            children.stop(names, STOP_S, interrupts.hurried)
            if not interrupts.count:
                preflight.share_settings(settings.HOME)
                for program in wanted:
                    children.start(program)
                announce("The control loop is up.")
            while not interrupts.count:
                children.tend()
                time.sleep(TICK_S)
        finally:
            children.stop(names, STOP_S, interrupts.hurried)
            say("Stopped.")


def _prepared_home() -> Home:
    if not os.environ.get("REDIS_URL"):
        raise Refusal("Apart from `up`, the site needs a Redis that its hosts share. Set REDIS_URL.")
    preflight.check_outside_redis(settings.REDIS_URL, "Start it, or correct REDIS_URL.")
    home: Home = settings.HOME
    home.create()
    open_record()
    connection.close()
    return home
