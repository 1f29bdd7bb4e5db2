"""A stand-in engine that batches, queues and preempts as vLLM does, on little CPU.

A token is four characters. An answer has `max_tokens` tokens, or fewer if the prompt asks for them with
"in N tokens" near its start. `GET /record` lists the requests that have ended, with how long each waited.
"""

import asyncio
import gc
import json
import re
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks.router.clock import sleep_until
from benchmarks.router.loopback import CHAT, COMPLETIONS, HOST
from benchmarks.router.upstreams.steps import Engine, Job, Scheduler
from benchmarks.router.upstreams.text import CHARACTERS_PER_TOKEN, answer_to, tokens_in
from benchmarks.router.upstreams.vllm_metrics import Metrics
from benchmarks.router.upstreams.wire import MODELS, Answer, wants_usage

ASKED_LENGTH = re.compile(r"\bin ([1-9]\d*) tokens\b")
DEFAULT_TOKENS = 16
KEPT_JOBS = 100_000
# After a longer pause of this process, the steps that it missed are not made up for.
MAX_CATCH_UP_S = 0.25


class Stepper:
    def __init__(self, engine: Engine, tokens_per_chunk: int, record_file: Path | None) -> None:
        self.scheduler = Scheduler(engine)
        self.metrics = Metrics(self.scheduler)
        self.ended: deque[Job] = deque(maxlen=KEPT_JOBS)
        self._tokens_per_chunk = tokens_per_chunk
        self._record_file = record_file
        self._has_work = asyncio.Event()
        self._has_chunk: dict[Job, asyncio.Event] = {}

    async def run(self) -> None:
        scheduler = self.scheduler
        while await self._has_work.wait():
            # Due times are absolute, so that a late timer does not slow the engine.
            now = time.monotonic()
            while scheduler.running or scheduler.waiting:
                now += scheduler.begin_step(now)
                await sleep_until(now)
                now = max(now, time.monotonic() - MAX_CATCH_UP_S)
                self.metrics.count_step(jobs := scheduler.end_step(now), now)
                for job in jobs:
                    if job.is_complete or (job.generated - 1) % self._tokens_per_chunk == 0:
                        self._has_chunk[job].set()
            self._has_work.clear()

    @contextmanager
    def submitted(self, job: Job) -> Iterator[asyncio.Event]:
        """Yields an event that is set for each chunk. Leaving early aborts the job."""
        self.scheduler.add(job)
        self._has_chunk[job] = asyncio.Event()
        self._has_work.set()
        try:
            yield self._has_chunk[job]
        finally:
            self.scheduler.remove(job, time.monotonic())
            del self._has_chunk[job]
            self.ended.append(job)
            if self._record_file:
                with self._record_file.open("a") as file:
                    file.write(json.dumps(vars(job)) + "\n")


class Handlers:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._serials = count()

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response(MODELS)

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._stepper.metrics.text(), content_type="text/plain")

    async def record(self, _: web.Request) -> web.Response:
        return web.json_response([asdict(job) for job in self._stepper.ended])

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        is_chat = request.path == CHAT
        prompt = "".join(message["content"] for message in body["messages"]) if is_chat else body["prompt"]
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        asked = int(found[1]) if (found := ASKED_LENGTH.search(prompt[:100])) else None
        tokens = min(filter(None, (limit, asked)), default=DEFAULT_TOKENS)
        job = Job(prompt[:40].partition(" ")[0], tokens_in(prompt), tokens, time.monotonic())
        engine = self._stepper.scheduler.engine
        if engine.blocks_for(job.prompt_tokens + tokens) > engine.blocks:
            error = {"message": "The request does not fit in the KV cache.", "type": "BadRequestError"}
            return web.json_response({"error": error}, status=400)

        name = f"chatcmpl-{next(self._serials)}"
        answer = Answer(name, "fp_batching", int(time.time()), is_chat, job.prompt_tokens, tokens)
        text = answer_to(prompt, tokens)
        with self._stepper.submitted(job) as has_chunk:
            if not body.get("stream"):
                while not job.is_complete:
                    await has_chunk.wait()
                    has_chunk.clear()
                return web.Response(body=answer.whole(text), content_type="application/json")
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            sent = 0
            while sent < tokens:
                await has_chunk.wait()
                has_chunk.clear()
                start, sent = sent, job.generated
                piece = text[start * CHARACTERS_PER_TOKEN : sent * CHARACTERS_PER_TOKEN]
                await response.write(answer.chunk(piece, is_first=start == 0))
        await response.write_eof(b"".join(answer.ending(wants_usage(body))))
        return response


def flags_of(engine: Engine) -> list[str]:
    # Not as vLLM's flags, from which a site that launches it would read its limit.
    return ["--engine", json.dumps(asdict(engine))]


def parse() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.router.upstreams.batching", description=__doc__)
    add = parser.add_argument
    add("--port", type=int, required=True)
    add("--metrics", action="store_true", help="serve /metrics, under vLLM's names")
    add("--record", type=Path, metavar="FILE", help="also append each ended request here, as a line of JSON")
    add("--tokens-per-chunk", type=int, default=1, metavar="N", help="after the first; more saves CPU")
    add("--engine", type=json.loads, default={}, metavar="JSON", help=f"any of {asdict(Engine())}")
    return parser.parse_args()


def serve(options: Namespace) -> None:
    engine = Engine(**options.engine)
    stepper = Stepper(engine, options.tokens_per_chunk, options.record)
    handlers = Handlers(stepper)

    async def stepping(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(stepper.run())
        yield
        task.cancel()

    application = web.Application(client_max_size=32 << 20)
    application.cleanup_ctx.append(stepping)
    application.add_routes(
        [
            *(web.get(path, handlers.models) for path in ("/v1/models", "/health")),
            *(web.post(path, handlers.generate) for path in (CHAT, COMPLETIONS)),
            web.get("/record", handlers.record),
        ]
    )
    if options.metrics:
        application.router.add_get("/metrics", handlers.metrics)
    # Garbage-collecting the imported modules would pause it for as long as a step.
    gc.freeze()
    web.run_app(
        application,
        host=HOST,
        port=options.port,
        backlog=1024,
        access_log=None,
        handler_cancellation=True,
        handle_signals=False,
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    serve(parse())
