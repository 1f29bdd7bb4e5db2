"""The engine's OpenAI-compatible HTTP."""

import hmac
import time
from typing import Any, Protocol

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from serving.api.errors import ApiError
from serving.api.request_body import MAX_BODY_BYTES, parse_body
from serving.api.responses import Json, model_card, model_list
from serving.engine.loop import StepLoop
from serving.system.logs import request_id


class Endpoints(Protocol):
    paths: tuple[str, ...]

    @property
    def steps(self) -> StepLoop[Any]: ...

    async def answer(
        self, http: web.Request, path: str, body: dict[str, Any]
    ) -> web.StreamResponse | Json: ...


class Server:
    def __init__(self, name: str, key: str, facts: Json, endpoints: Endpoints) -> None:
        self._card = model_card(name, int(time.time())) | facts
        self._authorization = f"Bearer {key}".encode()
        self._endpoints = endpoints

    def application(self) -> web.Application:
        # The router adds a few fields to a body.
        app = web.Application(client_max_size=2 * MAX_BODY_BYTES, middlewares=[self._demand_key])
        app.router.add_get("/v1/models", self._models)
        app.router.add_put("/v1/neighbours/{replicas:[1-9][0-9]*}", self._share_node)
        app.router.add_post("/{path:.*}", self._answer)
        return app

    @web.middleware
    async def _demand_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if hmac.compare_digest(given, self._authorization):
            return await handler(request)
        return _json(ApiError(401, "A replica takes requests only from its site's routers.").body(), 401)

    async def _models(self, http: web.Request) -> web.Response:
        return _json(model_list([self._card | {"engine": self._endpoints.steps.describe()}]))

    async def _share_node(self, http: web.Request) -> web.Response:
        self._endpoints.steps.share_node(int(http.match_info["replicas"]))
        return web.Response(text=self._endpoints.steps.describe())

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        request_id.set(http.headers.get("X-Request-Id", ""))
        path, paths = http.path.removeprefix("/v1"), self._endpoints.paths
        try:
            if path not in paths:
                raise ApiError(404, f"This fleet serves {' and '.join('/v1' + each for each in paths)}.")
            answer = await self._endpoints.answer(http, path, parse_body(path, await http.read()))
        except ApiError as error:
            return _json(error.body(), error.status)
        return _json(answer) if isinstance(answer, dict) else answer


def _json(payload: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), status=status, content_type="application/json")
