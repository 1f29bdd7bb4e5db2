import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from redis import RedisError

from serving.api.errors import ApiError
from serving.api.request_body import PROMPT_FIELDS, model_named_in
from serving.api.responses import model_card, model_list
from serving.protocol.redis_clients import connect_async
from serving.router.admission.controller import AdmissionController
from serving.router.attempt import Upstreams
from serving.router.auth import Authenticator, Directory
from serving.router.client_connection import (
    BodyBudget,
    ClientConnection,
    ClientDisconnected,
    DisconnectWatcher,
    Receive,
    Scope,
    Send,
)
from serving.router.handler import RequestHandler, Router
from serving.router.health.in_flight import InFlightMonitor
from serving.router.http_client import IDLE_S
from serving.router.metrics.meter import NO_KEY, Meter
from serving.router.request import Request
from serving.system.logs import about

logger = logging.getLogger(__name__)

Application = Callable[..., Awaitable[None]]

MONITOR_INTERVAL_S = 0.2
FLUSH_INTERVAL_S = 1


@asynccontextmanager
async def running_router(redis_url: str, authenticator: Authenticator) -> AsyncIterator[Router]:
    async with connect_async(redis_url) as redis:
        admission, meter = AdmissionController(redis_url), Meter(redis)
        router = Router(admission, meter, InFlightMonitor(admission, meter), Upstreams())
        stopping = asyncio.Event()
        last_words = [
            asyncio.create_task(each)
            for each in (admission.run(), _flush_meter(meter, authenticator, stopping))
        ]
        chores = [
            asyncio.create_task(each) for each in (_monitor_requests(router), authenticator.refresh_forever())
        ]
        try:
            yield router
        finally:
            for chore in chores:
                chore.cancel()
            admission.stop()
            stopping.set()
            router.upstreams.pool.close_idle(time.monotonic())
            await asyncio.gather(*last_words)


async def _monitor_requests(router: Router) -> None:
    while True:
        await asyncio.sleep(MONITOR_INTERVAL_S)
        signal = ""
        try:
            signal = router.monitor.check_all()
        except Exception:
            # The heartbeat must go on.
            logger.exception("A round of the requests in flight failed")
        router.admission.heartbeat(signal)
        router.upstreams.pool.close_idle(time.monotonic() - IDLE_S)


async def _flush_meter(meter: Meter, authenticator: Authenticator, stopping: asyncio.Event) -> None:
    last = False
    while not last:
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_INTERVAL_S):
                last = await stopping.wait()
        with suppress(RedisError):
            await meter.flush(authenticator.take_used())


class RouterMiddleware:
    """Answers /v1/ itself, and hands every other path to the application that it wraps."""

    _router: Router

    def __init__(
        self, app: Application, redis_url: str, directory: Directory, budget: BodyBudget | None = None
    ):
        self._app = app
        self._redis_url = redis_url
        self._authenticator = Authenticator(directory)
        self._budget = budget or BodyBudget()
        self._watcher = DisconnectWatcher()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith("/v1/"):
            with ClientConnection(scope, receive, send, self._budget, self._watcher) as client:
                try:
                    await self._answer(client)
                except ApiError as error:
                    logger.info("Refused.", extra=about(client.request_id, status=error.status))
                    await client.fail(error)
                except ClientDisconnected:
                    raise
                except Exception:
                    logger.exception("A request failed.", extra=about(client.request_id))
                    await client.fail(ApiError(500, "The router failed. Its log names this request's id."))
        elif scope["type"] == "lifespan":
            await self._live(receive, send)
        else:
            await self._app(scope, receive, send)

    async def _answer(self, client: ClientConnection) -> None:
        if client.method == "POST":
            await (await self._admit(client)).run()
            return
        authorization = client.header(b"authorization")
        caller = await self._authenticator.identify(authorization)
        method, path = client.method, client.path
        if method == "GET" and path == "/models":
            cards = [
                model_card(route.name, route.created)
                for route in caller.routes.values()
                if not route.observed
            ]
            await client.reply_json(model_list(cards))
        elif method == "GET" and path.startswith("/models/"):
            route = await self._authenticator.route(caller, authorization, path.removeprefix("/models/"))
            await client.reply_json(model_card(route.name, route.created))
        else:
            raise _no_endpoint(client)

    async def _admit(self, client: ClientConnection) -> RequestHandler:
        """Counts a request that ends here. A Journey counts its own."""
        authorization, key_id, fleet_id = client.header(b"authorization"), NO_KEY, None
        try:
            caller = await self._authenticator.identify(authorization)
            key_id = caller.key_id
            if client.path not in PROMPT_FIELDS:
                raise _no_endpoint(client)
            content = await client.read_body(key_id)
            try:
                request = Request(client.path, content)
            except ApiError:
                if (named := caller.routes.get(model_named_in(content))) and not named.observed:
                    fleet_id = named.fleet_id
                raise
            route = await self._authenticator.route(caller, authorization, request.model)
            return RequestHandler(self._router, client, caller.on(route), route, request)
        except BaseException as error:
            self._router.meter.count_refusal(fleet_id, key_id, _cause_of(error))
            raise

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with running_router(self._redis_url, self._authenticator) as self._router:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


def _no_endpoint(client: ClientConnection) -> ApiError:
    message = f"There is no endpoint {client.method} /v1{client.path[:100]}."
    return ApiError(404, message, code="unknown_url")


def _cause_of(error: BaseException) -> str:
    if isinstance(error, ApiError):
        return error.code or "bad_request"
    return "hung_up" if isinstance(error, asyncio.CancelledError | ClientDisconnected) else "router_failed"
