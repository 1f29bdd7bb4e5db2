"""Starts a site with the built-in engine, or a llama-server, and sends load to either."""

import asyncio
import json
import os
import random
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.engine.options import Options
from benchmarks.engine.trials import NO_GPU
from benchmarks.processes import PYTHON, Server
from benchmarks.router.contestants.site import Commands
from benchmarks.router.loopback import HOST, free_port

FLEET = "model"
# One token each, in both models.
WORDS = "the of and time day work city water small light read house long old"

Body = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    # The processes that run the model.
    pids: list[int]


@dataclass(frozen=True)
class Reply:
    first_s: float
    text: str
    written: int


def text_of(words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS.split(), k=words))


@contextmanager
def on_cores(cores: Iterable[int]) -> Iterator[None]:
    """Pins this process, and whatever it starts meanwhile, to the cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def site(model: Path, cores: Sequence[int], *flags: str, replicas: int = 1) -> Iterator[Endpoint]:
    """Runs a whole site on those cores, including the router, Redis and Celery."""
    up = [*PYTHON, "fleetops", "up", "--no-demo", "--bind", f"{HOST}:0", "--workers", "1"]
    with tempfile.TemporaryDirectory(prefix="benchmark-") as home:
        commands = Commands(home)
        with on_cores(cores):
            server = Server(up, commands.variables | NO_GPU)
        with server:
            server.wait_until(lambda: "fleetops is up" in server.output)
            commands.run("fleet", "add", FLEET, "--model", str(model), "--fixed", str(replicas), *flags)
            key = commands.run("key", "create", "admin", "--scope", "infer")
            server.wait_until(lambda: commands.has_exactly_ready(replicas))
            [fleet] = json.loads(commands.run("status", "--json"))["fleets"]
            pids = [each["pid"] for each in fleet["replicas"]]
            yield Endpoint(re.findall(r"API +(http://\S+:\d+)", server.output)[0], key, pids)


@contextmanager
def llama_server(options: Options, weights: str, slots: int) -> Iterator[Endpoint]:
    port = free_port()
    sizes = ["--parallel", str(slots), "--ctx-size", str(1024 * slots)]
    command = [*options.llama("llama-server", weights), *sizes, "--host", HOST, "--port", str(port)]
    with Server(command, {}, options.cores[0]) as server:
        server.wait_until(lambda: "listening on" in server.output and "model loaded" in server.output)
        yield Endpoint(f"http://{HOST}:{port}", "none", [server.family()[0].pid])


def send(endpoint: Endpoint, path: str, bodies: Sequence[Body], clients: int) -> tuple[list[Reply], float]:
    """Each client sends one request at a time. Returns the replies, and the time for all."""

    async def run() -> list[Reply]:
        replies, waiting = [], iter(bodies)

        async def client() -> None:
            replies.extend([await _ask(session, f"/v1{path}", body) for body in waiting])

        headers = {"Authorization": f"Bearer {endpoint.key}"}
        # llama-server closes a connection after a stream, without saying so.
        connector = aiohttp.TCPConnector(force_close=bool(bodies[0].get("stream")))
        async with aiohttp.ClientSession(endpoint.url, connector=connector, headers=headers) as session:
            await asyncio.gather(*(client() for _ in range(clients)))
        return replies

    started = time.perf_counter()
    return uvloop.run(run()), time.perf_counter() - started


async def _ask(session: aiohttp.ClientSession, path: str, body: Body) -> Reply:
    """Sends one request. A stream with no `stream_options` is abandoned at its first token."""
    started, first_s, text, written = time.perf_counter(), 0.0, "", 0
    async with session.post(path, json={"model": FLEET, **body}) as response:
        if response.status != 200:
            raise SystemExit(f"A request failed with status {response.status}: {await response.text()}")
        if not body.get("stream"):
            await response.json()
            return Reply(time.perf_counter() - started, "", 0)
        async for line in response.content:
            if line.startswith(b"data: {"):
                first_s, chunk = first_s or time.perf_counter() - started, json.loads(line[6:])
                text += "".join(each.get("delta", {}).get("content") or "" for each in chunk["choices"])
                written = (chunk.get("usage") or {}).get("completion_tokens", written)
                if "stream_options" not in body:
                    break
    return Reply(first_s, text, written)
