import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from serving.api.bodies import CHAT_PATH, COMPLETION_PATH, parse_body
from serving.api.errors import ApiError
from serving.api.responses import model_card, model_list
from serving.router.callers import Callers, LookUp
from serving.router.dispatch import Dispatcher, open_dispatcher
from serving.router.exchange import ClientGone, Exchange, Receive, Scope, Send
from serving.router.ledger import Limits

logger = logging.getLogger(__name__)

Application = Callable[..., Awaitable[None]]


class RouterMiddleware:
    """Answers /v1/ itself, and hands every other path to the application that it wraps."""

    _dispatcher: Dispatcher

    def __init__(self, app: Application, redis_url: str, look_up: LookUp, limits: Limits | None = None):
        self._app = app
        self._redis_url = redis_url
        self._callers = Callers(look_up)
        self._limits = limits or Limits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http" and scope["path"].startswith("/v1/"):
            exchange = Exchange(scope, receive, send)
            with suppress(ClientGone):
                try:
                    await self._answer(exchange)
                except ApiError as error:
                    await exchange.fail(error)
                except ClientGone:
                    raise
                except Exception:
                    logger.exception("Request %s failed", exchange.request_id)
                    await exchange.fail(ApiError(500, "The router failed. Its log names this request's id."))
        else:
            await self._app(scope, receive, send)

    async def _answer(self, exchange: Exchange) -> None:
        authorization = exchange.header("authorization")
        caller = await self._callers.identify(authorization)
        method, path = exchange.method, exchange.path
        if method == "POST" and path in (CHAT_PATH, COMPLETION_PATH):
            body = parse_body(path, await exchange.read_body())
            route = await self._callers.route(authorization, body["model"])
            await exchange.while_connected(self._dispatcher.dispatch(exchange, route, body))
        elif method == "GET" and path == "/models":
            cards = [model_card(route.name, route.created) for route in caller.routes.values()]
            await exchange.reply_json(model_list(cards))
        elif method == "GET" and path.startswith("/models/"):
            route = await self._callers.route(authorization, path.removeprefix("/models/"))
            await exchange.reply_json(model_card(route.name, route.created))
        else:
            raise ApiError(404, f"There is no endpoint {method} /v1{path[:100]}.", code="unknown_url")

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with open_dispatcher(self._redis_url, self._limits) as self._dispatcher:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})
