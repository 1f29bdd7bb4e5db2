"""An engine process's life: load, serve until SIGTERM, finish the requests in hand."""

import asyncio
import gc
import signal
import socket
from typing import Any

import torch
import transformers
import uvloop
from aiohttp import web

from serving.engine.allocator import settle_allocator
from serving.engine.checkpoint import Checkpoint, choose_device
from serving.engine.encode.endpoints import EncodingEndpoints
from serving.engine.generate.endpoints import GeneratingEndpoints
from serving.engine.generate.generator import Generator
from serving.engine.generate.prompts import Prompts
from serving.engine.loop import StepLoop
from serving.engine.server import Endpoints, Server
from serving.orders import Launch, Task
from serving.weights import folder_of


def run(launch: Launch) -> None:
    transformers.utils.logging.disable_progress_bar()
    # Loading is mostly one thread's work, and other replicas may be serving.
    torch.set_num_threads(1)
    device = choose_device(launch.ordinal)
    checkpoint = Checkpoint(folder_of(launch.model), device, trust_remote_code=launch.model.trust_remote_code)
    endpoints: Endpoints
    if launch.task == Task.GENERATE:
        prompts = Prompts(checkpoint)
        generator = Generator(checkpoint, launch.slots, launch.kv_cache_bytes, launch.replicas)
        endpoints = GeneratingEndpoints(launch.name, generator, prompts)
    else:
        endpoints = EncodingEndpoints(launch.name, checkpoint, launch.task)
    # A collection would otherwise walk all of torch and transformers, in the middle of a step.
    gc.freeze()
    settle_allocator()
    server = Server(
        launch.name, torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", endpoints
    )
    uvloop.run(_serve(server, endpoints.steps, device, socket.socket(fileno=launch.socket_fd)))


async def _serve(server: Server, steps: StepLoop[Any], device: torch.device, listener: socket.socket) -> None:
    http = web.AppRunner(server.application(), handler_cancellation=True, access_log=None)
    await http.setup()
    await web.SockSite(http, listener, backlog=4096).start()
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)

    def step() -> None:
        # Each thread has a current device of its own.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            steps.run()

    async def finish() -> None:
        try:
            await told_to_stop.wait()
            await http.cleanup()
        finally:
            steps.close()

    # A fault in the loop itself ends the process: the router retries elsewhere, and the fleet replaces it.
    await asyncio.gather(asyncio.to_thread(step), finish())
