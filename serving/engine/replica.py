"""An engine process's life: load, serve until SIGTERM, finish the requests in hand."""

import asyncio
import signal
import socket

import transformers
from aiohttp import web

from serving.engine.loop import StepLoop
from serving.engine.prompts import Prompts
from serving.engine.runner import Runner, choose_device
from serving.engine.server import Server
from serving.orders import Launch
from serving.weights import folder_of


def run(launch: Launch) -> None:
    transformers.utils.logging.disable_progress_bar()
    folder = folder_of(launch.model)
    runner = Runner(folder, choose_device(launch.ordinal))
    prompts = Prompts(folder, runner.context_length)
    runner.end_tokens.add(prompts.end_token)
    # One more, for the keeper's probe: its silence then means a hang, and never a full batch.
    steps = StepLoop(runner, launch.slots + 1)
    server = Server(launch.name, runner.device_name, prompts, steps)
    asyncio.run(_serve(server, steps, socket.socket(fileno=launch.socket_fd)))


async def _serve(server: Server, steps: StepLoop, listener: socket.socket) -> None:
    http = web.AppRunner(server.application(), handler_cancellation=True, access_log=None)
    await http.setup()
    await web.SockSite(http, listener).start()
    told_to_stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_stop.set)

    async def finish() -> None:
        try:
            await told_to_stop.wait()
            await http.cleanup()
        finally:
            steps.close()

    # A fault in a step ends the process: the router retries elsewhere, and the fleet replaces it.
    await asyncio.gather(asyncio.to_thread(steps.run), finish())
