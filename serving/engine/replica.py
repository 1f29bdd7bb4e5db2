"""An engine process's life: load, serve until SIGTERM, finish the requests in hand."""

import asyncio
import logging
import signal
import socket
from typing import Any

import torch
import uvloop
from aiohttp import web

from serving.engine.loading import LoadedModel, load
from serving.engine.loop import StepLoop
from serving.engine.server import Server
from serving.protocol.messages import LaunchConfig

logger = logging.getLogger(__name__)


def run(launch: LaunchConfig, loaded: LoadedModel | None, phase_ends: dict[str, float]) -> None:
    loaded = loaded or load(launch.order, phase_ends)
    device, endpoints = loaded.device, loaded.open(launch)
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "ends": phase_ends,
    }
    server = Server(launch.order.fleet_name, launch.order.key, facts, endpoints)
    logger.info("Serving %s on %s.", launch.order.fleet_name, facts["device"])
    uvloop.run(_serve(server, endpoints.steps, device, socket.socket(fileno=launch.socket_fd)))


async def _serve(server: Server, steps: StepLoop[Any], device: torch.device, listener: socket.socket) -> None:
    http = web.AppRunner(server.application(), handler_cancellation=True, access_log=None)
    await http.setup()
    await web.SockSite(http, listener, backlog=4096).start()
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)

    def step() -> None:
        # Each thread has a current device of its own.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            steps.run()

    async def finish() -> None:
        try:
            await terminated.wait()
            logger.info("Told to stop. Finishing the requests in hand.")
            await http.cleanup()
        finally:
            steps.close()

    # A fault in the loop itself ends the process: the router retries elsewhere, and the fleet replaces it.
    await asyncio.gather(asyncio.to_thread(step), finish())
